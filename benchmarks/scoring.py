"""Binary scoring of a simulator's predictions: any positive feedback against the rest."""

from sklearn.metrics import roc_auc_score

from recsimu.data.splits import compute_training_lengths, get_held_out_mask


def get_positive_mask(log):
    return log.feedback > log.classes.negative


def get_test_mask(log):
    """Return the mask of the events that `select_training_events` omits: the last tenth of each history."""
    return get_held_out_mask(log, compute_training_lengths(log))


def predict_positive_probability(simulator, log, event_mask):
    positive_classes = slice(log.classes.negative + 1, None)
    return simulator.predict_proba(log, event_mask)[:, positive_classes].sum(1)


def compute_auc(simulator, log, event_mask):
    return roc_auc_score(get_positive_mask(log)[event_mask], predict_positive_probability(simulator, log, event_mask))
