"""Several devices and several processes. Each needs a separate interpreter."""

import socket
import subprocess

import pytest

from tests.subprocesses import build_python_command, run_python_script


@pytest.mark.extended
def test_sharded_rows_give_the_optimum_without_gathering_x(pytestconfig):
    script = """
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_enable_x64", True)
        import re, jaxlr
        from jax.sharding import AxisType, NamedSharding, PartitionSpec
        from dataclasses import replace
        from jaxlr.core import derivatives, hessians
        from jaxlr.host.fitting import step_chunks
        from tests import analytic_reference
        from tests.data import make_well_conditioned_data

        def check_collectives(compiled):
            pattern = r"= (.*?) (all-gather|all-to-all|all-reduce|collective-permute)"
            lines = re.findall(pattern, compiled.as_text())
            assert "all-reduce" in {kind for _, kind in lines}
            for shapes, kind in lines:
                for shape in re.findall(r"\\[([\\d,]+)\\]", shapes):
                    # Only a sample of a tenth of the rows moves: its indices, and then its values.
                    limit = X.size / 9 if kind == "all-reduce" else len(X) / 9
                    assert np.prod([*map(int, shape.split(","))]) < limit, (kind, shape)

        X, y = make_well_conditioned_data(0, 200_004, 12)
        expected = analytic_reference.compute_optimum(X, y)
        for kind in (AxisType.Auto, AxisType.Explicit):
            rows = NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data"))
            sharded = jax.device_put((X, y), rows)
            compiled = jax.jit(jaxlr.solve).lower(*sharded).compile()
            check_collectives(compiled)
            np.testing.assert_allclose(compiled(*sharded).theta, expected, atol=1e-7)

        advance, calls = step_chunks.advance_fit, []
        step_chunks.advance_fit = lambda *args: calls.append(args) or advance(*args)
        with jax.set_mesh(rows.mesh):
            model = jaxlr.fit(*sharded)
        np.testing.assert_allclose(model.theta, expected, atol=1e-7)
        check_collectives(advance.lower(*calls[0]).compile())

        # With 5 blocks on each device, no loop may hold a reduction across devices.
        problem, *_, state, _ = calls[0]
        config = replace(problem.data.config, block_bytes=2**20)
        problem = replace(problem, data=problem.data._replace(config=config))
        def make_passes(problem, theta):
            gradient = derivatives.evaluate_iterate(problem, 0.0, theta, 0 * theta).gradient
            return gradient, hessians.compute_hessian(problem, theta)
        text = jax.jit(make_passes).lower(problem, state.iterate.theta).compile().as_text()
        loops, entry = text.split("\\nENTRY")
        assert " while(" in entry and " all-reduce(" in entry and " all-reduce(" not in loops

        X, y, weights = X[:1001], y[:1001], np.arange(1001) % 3
        model = jaxlr.fit(X, y, weights=weights, devices=jax.devices()[1:])
        expected = analytic_reference.compute_optimum(X, y, weights=weights)
        np.testing.assert_allclose(model.theta, expected, atol=1e-7)
        reference = jaxlr.fit(X, y, weights=weights)
        actual, expected = (each.inference("hc0").cov for each in (model, reference))
        np.testing.assert_allclose(actual, expected, atol=1e-9)
        print("done")
    """
    assert run_python_script(script, pytestconfig.rootpath) == "done"


WORKER = """
    import functools, os, pytest
    from jaxlib import _jax
    # JAX has no setting for this, and would listen on the host's external address.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo
    process_index, port = int(sys.argv[1]), sys.argv[2]
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, process_index, coordinator_bind_address=f"127.0.0.1:{port}",
        heartbeat_timeout_seconds=10, shutdown_timeout_seconds=10,
        cluster_detection_method="deactivate",
    )
    import jaxlr
    from tests import analytic_reference
    from tests.data import make_well_conditioned_data

    X, y = make_well_conditioned_data(0, 1000, 4)
    X, y = X[np.argsort(y)], np.sort(y)
    X[:, 3] *= np.arange(1000) >= 300  # The first process has one class, and a column of zeros.
    local_rows = slice(300, None) if process_index else slice(300)
    model = jaxlr.fit(X[local_rows], np.where(y, "b", "a")[local_rows], distributed=True)
    np.testing.assert_allclose(model.theta, analytic_reference.compute_optimum(X, y), atol=1e-7)
    design = analytic_reference.add_intercept_column(X)
    hessian = 1000 * analytic_reference.compute_hessian(model.theta, design, y, 0, np.ones(1000))
    np.testing.assert_allclose(model.inference().cov, np.linalg.inv(hessian), atol=1e-9)
    print(model.theta.tolist(), flush=True)

    with pytest.raises(ValueError, match="On process 1: X has a missing value"):
        jaxlr.fit(X[local_rows] * (np.nan if process_index else 1), y[local_rows], distributed=True)
    with pytest.raises(ValueError, match="differ in l2"):
        jaxlr.fit(X[local_rows], y[local_rows], l2=process_index, distributed=True)
    family = jaxlr.Family(loss=lambda z, y: (z - y) ** 2 + process_index, mean=lambda z: z)
    with pytest.raises(ValueError, match="differ in family"):
        jaxlr.fit(X[local_rows], y[local_rows], family=family, distributed=True)
    X[:, 3] = np.arange(1000) >= 997
    with pytest.raises(jaxlr.SeparationError, match="rows 997, 998, 999"):
        jaxlr.fit(X[local_rows], y[local_rows], distributed=True)
    print("errors agree", flush=True)

    if process_index:
        os._exit(0)
    jaxlr.fit(X[local_rows], y[local_rows], l2=1, distributed=True)
    print("fitted without the other process", flush=True)
"""


def test_two_processes_agree_on_the_optimum_and_on_errors(pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    pipes = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "cwd": pytestconfig.rootpath,
    }
    workers = [
        subprocess.Popen([*build_python_command(WORKER), str(process_index), port], **pipes)
        for process_index in range(2)
    ]
    try:
        results = [worker.communicate(timeout=200) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    lines = [[line for line in out.splitlines() if "Gloo" not in line] for out, _ in results]
    assert lines[0] == lines[1], results
    assert lines[0][1:] == ["errors agree"], results
    assert workers[0].returncode != 0
