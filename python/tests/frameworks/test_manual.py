"""Runs the docs' programs that need a framework."""

from manual import run_example


def test_the_ray_example_prints_what_it_says(own_node):
    printed, promised = run_example("docs/ray.md", own_node)
    assert printed[-1:] == promised


def test_the_transfer_queue_example_opens_a_job_on_the_node(own_node):
    epilogue = f"""
from tensortier import Client
print("clients", Client({own_node.address!r}).node_stats()["clients"] > 1)
tq.close()
"""
    assert "clients True" in run_example("docs/transfer-queue.md", own_node, epilogue)[0]
