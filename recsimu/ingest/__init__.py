"""Conversion of files and data frames to a `Log` or `ItemFeatures`.

The entry points are `reader.read_log`, `item_features.read_items`, `item_features.read_users`,
`item_features.read_categories`, `scores.read_scores` and `id_list.read_id_list`.

| Module | Job |
|---|---|
| `paths`, `file_formats` | Glob patterns and downloads; the format of a file |
| `sources`, `delimited`, `nested` | Files, directories and frames as tables |
| `column_inference` | The role of each column |
| `value_parsers` | Flags, dates, event times and quantities |
| `rows` | The working set of rows, `--where`, and the accounting of removed rows |
| `list_cells`, `list_rows` | Cells that hold lists; rows with a list of items, as slates |
| `users`, `sessions` | User ids and session-end labels |
| `user_values` | The raw values of a user table |
| `random_flag` | The flag of uniformly random impressions |
| `context`, `outcomes` | The further columns of an event |
| `feedback`, `funnel` | Feedback classes, rewards, and attribution to impressions |
| `ordering`, `sorting` | Event order, duplicates and slates; the sorting primitives |
| `limits` | Size limits |
"""
