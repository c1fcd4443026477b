# shellcheck shell=bash
# Installing and building, for the scripts that source this from the top of the checkout.

as_root() {
    if [ "$EUID" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

# The lines of some lists, without comments.
listed() {
    sed -e 's/[[:space:]]*#.*//' -e '/^$/d' "$@" | sort -u
}

# install_packages LIST...: installs the Debian packages of these lists that are missing.
install_packages() {
    local package absent=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)

    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian: install your system's equivalents of $* yourself." >&2
        return
    fi
    for package in $(listed "$@"); do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            absent+=("$package")
    done
    [ ${#absent[@]} -gt 0 ] || return 0
    echo "Installing ${absent[*]}"
    apt+=(-o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 -o Dpkg::Use-Pty=0)
    as_root "${apt[@]}" update
    as_root "${apt[@]}" install -y --no-install-recommends "${absent[@]}" >/dev/null
}

# configure DIR [MESON_OPTION...]
configure() {
    local again=() output

    [ ! -e "$1/build.ninja" ] || again=(--reconfigure)
    output=$(meson setup "${again[@]}" "$@" 2>&1) || {
        echo "$output" >&2
        return 1
    }
}

# build DIR [MESON_OPTION...]
build() {
    echo "Building in $1"
    configure "$@" && ninja -C "$1" --quiet
}
