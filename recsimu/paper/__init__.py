"""The paper's baselines, experiments and findings. Nothing here imports Ray.

`split` selects the events. `experiments` lists the training specs, `models` builds the model of each spec, and
`training` fits it and stores its `scoring` results. `metrics` resamples those with `bootstrap`, `findings` tests the
paper's claims, and `tables` builds the output rows.
"""
