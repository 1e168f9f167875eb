"""Running a Python script in a subprocess."""

import subprocess
import sys
import textwrap


def build_python_command(script):
    """Return the command that runs `script` on the CPU, with sys, jax and np imported."""
    imports = "import sys, jax, numpy as np\njax.config.update('jax_platforms', 'cpu')\n"
    return [sys.executable, "-c", imports + textwrap.dedent(script)]


def run_python_script(script, working_directory):
    """Run `script`, assert that it succeeds, and return its standard output."""
    result = subprocess.run(
        build_python_command(script),
        capture_output=True,
        text=True,
        cwd=working_directory,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
