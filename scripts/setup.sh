# Sourced by the other scripts: changes to the checkout, installs into .venv if it is out of date, and activates it.
# Usage: source scripts/setup.sh [EXTRA]. PYTHON selects the interpreter for a new .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Prints the path of the first supported interpreter, preferring the version in .python-version.
find_python() {
    local candidate probe='import sys; assert sys.version_info >= (3, 14); print(sys.executable)'
    for candidate in "python$(<.python-version)" python3 python3.15; do
        # In the checkout, pyenv runs no other version than that of .python-version, so also try outside it.
        "$candidate" -c "$probe" 2>/dev/null || (cd / && "$candidate" -c "$probe" 2>/dev/null) && return
    done
    echo "bertjob needs Python 3.14 or later, and none is on PATH. Install one, or set PYTHON to its path" >&2
    return 1
}

stamp_file=".venv/installed-${1:-core}"
if ! cmp -s pyproject.toml "$stamp_file"; then
    if [[ ! -x .venv/bin/python ]]; then
        interpreter=${PYTHON:-$(find_python)} || exit
        "$interpreter" -m venv .venv
    fi
    .venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp_file"
fi
export PATH="$PWD/.venv/bin:$PATH"
