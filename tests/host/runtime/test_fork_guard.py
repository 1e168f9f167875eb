"""A forked child fits or raises, and never deadlocks."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing
import jax
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data()

def fit_model():
    import jaxlr
    try:
        print(jaxlr.fit(X, y).converged, flush=True)
    except RuntimeError as error:
        print("raised" if '"spawn"' in str(error) else error, flush=True)

def start_runtime_and_fit():
    jax.devices()
    fit_model()

def predict_labels():
    print((model.predict(X) == expected_labels).all(), flush=True)

def run_in_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join(timeout=60)
    child.kill()

run_in_child(start_runtime_and_fit)  # The child starts its own runtime.
jax.devices()
run_in_child(fit_model)  # The child is the first to import jaxlr.
import jaxlr
model = jaxlr.fit(X, y)
expected_labels = model.predict(X)
run_in_child(fit_model)
run_in_child(predict_labels)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork() and reads /proc")
def test_forked_child_raises_only_if_it_needs_an_inherited_runtime(pytestconfig):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
        timeout=300,
    )
    assert result.stdout.split() == ["True", "raised", "raised", "True"], result.stderr
