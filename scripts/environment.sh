# Sourced by the scripts beside it. All that it installs, but Debian's packages, goes under .env in the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
environment=$PWD/.env
vulkan=$environment/vulkan
mesa_driver=$vulkan/share/vulkan/icd.d/lvp_icd.$(uname -m).json

# Makes and activates a virtual environment that holds Pumice with the extra $1.
use_python() {
    local stamp=$environment/python/$1.installed
    if [ ! -x "$environment/python/bin/pip" ]; then
        local python=${PYTHON:-python3}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "Pumice needs Python 3.11 or newer. Name one with PYTHON=python3.12." >&2
            exit 1
        }
        "$python" -m venv "$environment/python"
    fi
    export PATH=$environment/python/bin:$PATH
    if [ ! "$stamp" -nt pyproject.toml ] || [ ! "$stamp" -nt scripts/constraints.txt ]; then
        echo "Installing Pumice and PyTorch in $environment/python ..." >&2
        pip install --quiet --constraint scripts/constraints.txt --editable ".[$1]"
        touch "$stamp"
    fi
}

# Installs those of Debian's packages that are missing, for the whole system.
use_packages() {
    if ! dpkg --status "$@" >/dev/null 2>&1; then
        local sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        echo "Installing $* with apt ..." >&2
        $sudo apt-get update --quiet=2
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "$@" >/dev/null
    fi
}

use_vulkan_tools() {
    if [ ! "$vulkan/installed" -nt scripts/fetch_vulkan.py ]; then
        echo "Installing Mesa's software driver and Vulkan's tools in $vulkan ..." >&2
        rm -rf "$vulkan"
        python scripts/fetch_vulkan.py "$vulkan"
        touch "$vulkan/installed"
    fi
    export LD_LIBRARY_PATH=$vulkan/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# Falls back on Mesa's software driver where the machine has no Vulkan device.
use_device() {
    if ! pumice devices >/dev/null 2>&1; then
        use_vulkan_tools
        export VK_DRIVER_FILES=$mesa_driver
    fi
}
