"""Serve a policy over HTTP with Ray Serve, on loopback, and write a log that `recsimu run` reads with no flags.

    pip install 'recsimu[serve]'
    python examples/serve_ray.py run/policies/dqn served.csv

    curl 127.0.0.1:8000/recommend -d '{"user_id": "u1", "history": [["i17", "click"]], "k": 3}'
    curl 127.0.0.1:8000/feedback -d '{"user_id": "u1", "item_id": "i4", "feedback": "click"}'

The log is a funnel: a row for each impression, with its propensity, and a row for each feedback that follows.
"""

import csv
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from ray import serve
from starlette.responses import JSONResponse

import recsimu
from recsimu.runtime import ray_session
from recsimu.runtime.ray_internals import bind_serve_replica_to_loopback

HOST = "127.0.0.1"
COLUMNS = ("user_id", "timestamp", "item_id", "feedback", "position", "propensity", "is_random")


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Recommender:
    """One replica, which is the only writer of the log. With more replicas, give each its own file."""

    def __init__(self, policy_directory, log_file, exploration_rate):
        bind_serve_replica_to_loopback()
        self.policy = recsimu.load_policy(policy_directory)
        self.exploration_rate = exploration_rate
        self.log_file = log_file

    async def __call__(self, request):
        handler = {"/recommend": self.recommend_items, "/feedback": self.record_feedback}.get(request.url.path)
        if handler is None:
            return JSONResponse({"error": "POST to /recommend or /feedback."}, status_code=404)
        try:
            return handler(**await request.json())
        except (recsimu.InputError, TypeError, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)

    def recommend_items(self, user_id, history, k=1):
        (recommendations,) = self.policy.recommend_with_scores([history], k, exploration_rate=self.exploration_rate)
        rows = [
            (item_id, "impression", position, propensity, is_random)
            for position, (item_id, _, propensity, is_random) in enumerate(recommendations)
        ]
        self.append_rows(user_id, rows)
        return {"items": [recommendation.item for recommendation in recommendations]}

    def record_feedback(self, user_id, item_id, feedback):
        # An unknown name raises an InputError here, and not in the next run.
        self.policy.fitted.vocabulary.encode_feedback([feedback])
        self.append_rows(user_id, [(item_id, feedback, None, None, None)])
        return {}

    def append_rows(self, user_id, rows):
        timestamp = time.time_ns() // 1000
        with self.log_file.open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if file.tell() == 0:
                writer.writerow(COLUMNS)
            writer.writerows((user_id, timestamp, *row) for row in rows)


@contextmanager
def run_server(policy_directory, log_file, exploration_rate=0.05, port=8000):
    """Serve for the duration of the block, and yield the URL."""
    with ray_session():
        serve.start(http_options={"host": HOST, "port": port})
        try:
            serve.run(Recommender.bind(Path(policy_directory).resolve(), Path(log_file).resolve(), exploration_rate))
            yield f"http://{HOST}:{port}"
        finally:
            serve.shutdown()


if __name__ == "__main__":
    with run_server(*sys.argv[1:3]) as url:
        print(f"Serving on {url}. Stop it with Ctrl-C.", flush=True)
        threading.Event().wait()
