"""Run the pipeline on a log of the paper's size, and measure how cost and quality depend on the catalog size.

python benchmarks/scale.py --out DIR [--parts run truth searches reach growth]

run       write the log to DIR and profile `recsimu run` on it. The other parts read this run
truth     compare the simulated policy values with the ground truth
searches  compare exact retrieval among the most frequent items with retrieval from the whole catalog
reach     measure DQN's true reward for several sizes of the candidate index
growth    compare the cost of each operation with its cost on a catalog of 10,000 items
"""

import json
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import faiss
import numpy as np
import pyarrow.parquet
import torch
from console import create_parser, print_header, print_row
from minutes import profile_run
from scoring import get_positive_mask
from sklearn.metrics import roc_auc_score
from timing import measure_duration, measure_rate
from training_workload import create_training_workload
from workloads import create_batched_env_workload, create_request_workload, fit_briefly

import recsimu
from recsimu.data.splits import get_validation_and_test_masks
from recsimu.features import exposure, factorization
from recsimu.models.action_mask import ActionMask
from recsimu.models.candidate_index import MAX_INDEXED_ITEMS
from recsimu.policies.agents import DQNAgent
from recsimu.policies.candidates import FIRST_MEMBER
from recsimu.worlds.figures import BUILT_IN_POLICY_KINDS
from recsimu.worlds.paper_shape import ITEM_COUNT, paper_shaped
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values

PARTS = ("run", "truth", "searches", "reach", "growth")
SMALL_ITEM_COUNT = 10_000
EPISODE_COUNT = 400
MEASUREMENT_SECONDS = 3.0
PRIOR_COUNTS = (1, 3, 10, 30, 100)
QUERY_COUNT = 256
TOP_K = 10
IVF_LIST_COUNT = 2048
IVF_PROBE_COUNTS = (4, 16, 64)


def compute_group_rate_auc(log, event_groups):
    """Return the test AUC of each group's smoothed positive rate. The prior count is selected on validation events."""
    is_positive = get_positive_mask(log)
    validation_mask, test_mask = get_validation_and_test_masks(log)
    group_count = event_groups.max() + 1

    def compute_auc(training_mask, scored_mask, prior_count):
        positive_counts = np.bincount(event_groups[training_mask & is_positive], minlength=group_count)
        event_counts = np.bincount(event_groups[training_mask], minlength=group_count)
        rates = (positive_counts + prior_count * is_positive[training_mask].mean()) / (event_counts + prior_count)
        return roc_auc_score(is_positive[scored_mask], rates[event_groups[scored_mask]])

    best_prior_count = max(PRIOR_COUNTS, key=partial(compute_auc, ~test_mask & ~validation_mask, validation_mask))
    return compute_auc(~test_mask, test_mask, best_prior_count)


def print_ground_truth(world, log, run_directory):
    summary = json.loads((run_directory / "summary.json").read_text())
    item_auc = compute_group_rate_auc(log, log.item)
    user_auc = compute_group_rate_auc(log, log.get_event_users())
    print(f"AUC: simulator {summary['simulator']['auc']:.3f}, item's rate {item_auc:.3f}, user's rate {user_auc:.3f}")
    print_header("Policy", "Simulated", "Interval", "True")
    policies = {kind: recsimu.load_policy(run_directory / "policies" / kind) for kind in BUILT_IN_POLICY_KINDS}
    for name, truth in true_values(world, policies, episodes=EPISODE_COUNT).items():
        cells = ["", ""]
        if estimate := summary["policies"].get(name):
            cells = [f"{estimate['reward_per_step']:.3f}", f"{estimate['low']:.3f} to {estimate['high']:.3f}"]
        print_row(name, *cells, f"{truth.reward_per_step:.3f}")


def compute_queries_and_keys(simulator):
    """Return the `(dim, users)` retrieval queries of logged users, and the `(dim, items)` keys of the whole catalog."""
    discriminator = simulator.fitted.model.discriminator
    state_batch = simulator.observer.observe(simulator.initial_states.histories.select_users(np.arange(QUERY_COUNT)))
    context = discriminator.build_context(state_batch, FIRST_MEMBER)
    queries = discriminator.compute_retrieval_query(context, discriminator.encode(context))
    embedding_chunks = simulator.observer.item_embeddings.split(65_536)
    keys = torch.cat([discriminator.compute_retrieval_keys(chunk.T) for chunk in embedding_chunks], dim=1)
    return queries, keys


def build_ivf_index(queries, keys):
    """Return a Faiss index of the keys, and the queries in its coordinates.

    Whitening the queries and centering the keys changes no ranking, and aligns the inverted lists with the scores.
    """
    dim, query_count = queries.shape
    cholesky_factor = torch.linalg.cholesky(queries @ queries.T / query_count + 1e-6 * torch.eye(dim))
    vectors = ((keys.T - keys.mean(1)) @ cholesky_factor).contiguous().numpy()
    whitened_queries = torch.linalg.solve(cholesky_factor, queries).T.contiguous().numpy()
    ivf_index = faiss.index_factory(dim, f"IVF{IVF_LIST_COUNT},Flat", faiss.METRIC_INNER_PRODUCT)
    ivf_index.train(vectors)
    ivf_index.add(vectors)
    return ivf_index, whitened_queries


@torch.inference_mode()
def print_retrieval_comparison(simulator):
    """Time each search on one thread. Recall is against each user's `TOP_K` best items in the whole catalog."""
    queries, keys = compute_queries_and_keys(simulator)
    index = simulator.fitted.index
    indexed_keys = index.build_keys(keys[:, index.items])
    faiss.omp_set_num_threads(1)
    start_time = time.perf_counter()
    ivf_index, whitened_queries = build_ivf_index(queries, keys)
    build_seconds = time.perf_counter() - start_time

    def search_all_items():
        return torch.cat([(chunk.T @ keys).topk(TOP_K).indices for chunk in queries.split(16, dim=1)]).numpy()

    def search_indexed_items():
        return index.items[index.score_items(queries, indexed_keys, ActionMask()).topk(TOP_K).indices].numpy()

    def search_ivf_index(probe_count):
        _, items = ivf_index.search(whitened_queries, TOP_K, params=faiss.SearchParametersIVF(nprobe=probe_count))
        return items

    searches = {
        "exact, whole catalog": search_all_items,
        f"exact, {MAX_INDEXED_ITEMS:,} most frequent": search_indexed_items,
    }
    for probe_count in IVF_PROBE_COUNTS:
        label = f"Faiss IVF, {probe_count} probes (built in {build_seconds:.0f} s)"
        searches[label] = partial(search_ivf_index, probe_count)
    expected_items = search_all_items()
    print_header("Search", "µs per user", "Recall")
    for label, search in searches.items():
        recall = (search()[:, :, None] == expected_items[:, None]).any(2).mean()
        print_row(label, f"{1e6 * measure_duration(search) / QUERY_COUNT:,.0f}", f"{recall:.2f}")


def print_index_size_effect(world, policy):
    print_header(f"Items that {policy.kind} searches", "True reward per step")
    configs = {"all, with the default lower bound": policy.get_config()}
    for index_size in (4096, MAX_INDEXED_ITEMS, 131_072, len(policy.fitted.vocabulary.ids)):
        configs[f"{index_size:,}"] = {"max_indexed_items": index_size, "tail_candidate_count": 0}
    for label, config in configs.items():
        resized_policy = policy.from_weights(policy.fitted, policy.get_weights(), config)
        truth = true_values(world, {"policy": resized_policy}, episodes=EPISODE_COUNT // 2, insiders=())["policy"]
        print_row(label, f"{truth.reward_per_step:.3f} ± {truth.standard_error:.3f}")


def measure_update_seconds(simulator):
    """Time one update of DQN's learner on a batch sampled from `simulator`."""
    from ray.rllib.core import DEFAULT_MODULE_ID
    from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

    import rllib_agents

    rllib_agents.register_env(simulator)
    algorithm = rllib_agents.DQNConfig().environment("recsimu").build_algo()
    batch_size = algorithm.config.train_batch_size_per_learner

    def run_update():
        batch = SampleBatch(algorithm.worker.replay_buffer.sample(batch_size))
        algorithm.learner_group.update(batch=MultiAgentBatch({DEFAULT_MODULE_ID: batch}, batch_size))

    try:
        algorithm.train()
        return measure_duration(run_update, MEASUREMENT_SECONDS)
    finally:
        algorithm.stop()


def measure_costs(log, simulator):
    # The cost of an example is independent of how well the item embeddings and the exposure model are fitted.
    with (
        patch.object(exposure, "TRAINING_STEPS", 1),
        patch.multiple(factorization, ITERATIONS=1, EXTRA_ITERATIONS_PER_DOUBLING=0),
    ):
        example_rate = measure_rate(create_training_workload(log), MEASUREMENT_SECONDS)
    step_rate = measure_rate(create_batched_env_workload(simulator), MEASUREMENT_SECONDS)
    request_seconds = measure_duration(create_request_workload(DQNAgent(simulator.fitted), log), MEASUREMENT_SECONDS)
    return {
        "a training example, µs": 1e6 / example_rate,
        "an env step with item actions, µs": 1e6 / step_rate,
        "an agent update, ms": 1e3 * measure_update_seconds(simulator),
        "one recommend from DQN, ms": 1e3 * request_seconds,
    }


def print_cost_growth(log, simulator):
    _, small_log = paper_shaped(SMALL_ITEM_COUNT / ITEM_COUNT)
    small_costs = measure_costs(small_log, fit_briefly(small_log))
    large_costs = measure_costs(log, simulator)
    print_header("Cost of", f"{len(small_log.item_ids):,} items", f"{len(log.item_ids):,} items", "Growth")
    for name, small_cost in small_costs.items():
        print_row(name, f"{small_cost:.2f}", f"{large_costs[name]:.2f}", f"{large_costs[name] / small_cost:.1f}")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the paper's users, items and events")
    arguments = parser.parse_args()
    world, log = paper_shaped(arguments.scale)
    run_directory = arguments.out / "run"
    if "run" in arguments.parts:
        arguments.out.mkdir(parents=True)
        log_file = arguments.out / "events.parquet"
        pyarrow.parquet.write_table(table_of(log), log_file)
        profile_run([log_file, "--budget", "25m"], run_directory)
    torch.set_num_threads(1)
    if "truth" in arguments.parts:
        print_ground_truth(world, log, run_directory)
    if "searches" in arguments.parts:
        print_retrieval_comparison(recsimu.load_simulator(run_directory / "simulator"))
    if "reach" in arguments.parts:
        print_index_size_effect(world, recsimu.load_policy(run_directory / "policies" / "dqn"))
    if "growth" in arguments.parts:
        print_cost_growth(log, recsimu.load_simulator(run_directory / "simulator"))


if __name__ == "__main__":
    main()
