import subprocess

import pytest

from tests.helpers import skip_missing_requirement


@pytest.fixture
def mounted():
    """Return a function that builds a command prefix, which applies `mounts` in a private mount namespace."""
    unshare_command = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    if subprocess.run([*unshare_command, "mount -t tmpfs none /mnt"], capture_output=True).returncode:
        skip_missing_requirement("mount namespaces")
    return lambda mounts, afterwards=":": [
        *unshare_command,
        f'{mounts} && "$@"; status=$?; {afterwards}; exit $status',
        "sh",
    ]
