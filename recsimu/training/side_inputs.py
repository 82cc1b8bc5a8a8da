"""Whether a log has enough events and users to learn from its context, its user features and its outcomes."""

from dataclasses import replace

from recsimu.data.context import ContextVocabulary
from recsimu.data.log import Log
from recsimu.data.outcomes import check_outcomes
from recsimu.data.splits import select_training_events
from recsimu.errors import InputError
from recsimu.features.user_regression import select_user_tokens


def check_side_inputs(log: Log) -> None:
    """Raise the InputError that a fit to `log` would raise for them."""
    check_outcomes(log)
    ContextVocabulary.from_log(log)
    if log.user_features is not None:
        select_user_tokens(log.user_features, log)


def drop_unusable_inputs(sample: Log) -> Log:
    """Return `sample` without the context columns and the user table whose values are too rare in it.

    The result has no outcomes either, because a search trial scores only the feedback.
    """
    sample = replace(sample, outcomes={})
    if not sample.context and sample.user_features is None:
        return sample
    training_log = select_training_events(sample)

    def is_usable(log: Log) -> bool:
        try:
            check_side_inputs(log)
        except InputError:
            return False
        return True

    context = {
        name: sample.context[name]
        for name, values in training_log.context.items()
        if is_usable(replace(training_log, context={name: values}, user_features=None))
    }
    user_features = sample.user_features if is_usable(replace(training_log, context={})) else None
    return replace(sample, context=context, user_features=user_features)
