"""The environment variables of an entry. Its output is stored and published, so it inherits only an allowlist."""

import os
import sys
from pathlib import Path

EXTRA_NAMES_VARIABLE = "FEINT_ENTRY_VARIABLES"
"""Holds further names to pass on, separated by commas."""

# Exact names: a prefix such as HF_ or CUDA_ could match a credential.
_ALLOWED_NAMES = frozenset(
    """
    HOME USER LOGNAME TMPDIR TZ LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_NUMERIC
    LD_LIBRARY_PATH DYLD_LIBRARY_PATH DYLD_FALLBACK_LIBRARY_PATH
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONHASHSEED PYTHONUTF8 PYTHONIOENCODING
    PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION
    OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS VECLIB_MAXIMUM_THREADS
    CUDA_HOME CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE
    HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_ENABLE_MPS_FALLBACK
    XDG_CACHE_HOME TORCH_HOME HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE TRANSFORMERS_OFFLINE
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NO_PROXY no_proxy
    """.split()  # noqa: SIM905
)
_URL_NAMES = frozenset(
    ["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"]
)


def build_entry_environment() -> dict[str, str]:
    """The allowed variables of this process. A URL is allowed only if it has no user name or password.

    Entries of 2017 call `python`, which is feint's interpreter if PATH has no other.
    """
    allowed_names = _ALLOWED_NAMES | {name.strip() for name in os.environ.get(EXTRA_NAMES_VARIABLE, "").split(",")}
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in allowed_names or (name in _URL_NAMES and "@" not in value)
    }
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    return inherited | {"PATH": path, "FEINT_PYTHON": sys.executable}
