# shellcheck shell=bash
# Completion for stagefs. Commands, options and their values all come from --help.

# Offers the lines of standard input that continue the current word. Nothing in them is expanded.
_stagefs_offer() {
    local line
    while IFS= read -r line; do
        [[ $line != "$cur"* ]] || COMPREPLY+=("$line")
    done
}

_stagefs_commands() {
    "${words[0]}" --help 2>/dev/null | sed -nE 's/^  ([a-z]+) .*/\1/p'
}

# One line for each option of the command: its name, then its value's if it takes one.
_stagefs_options() {
    "${words[0]}" "${words[1]}" --help 2>/dev/null |
        sed -nE 's/^  (-[a-z], )?(--[a-z-]+)( [^ ]+)?( .*)?$/\2\3/p'
}

# Every installed profile is also built in.
_stagefs_profiles() {
    local file
    for file in "${BASH_SOURCE[0]%/*}"/../../stagefs/profiles/*.rules; do
        [[ ! -e $file ]] || basename "$file" .rules
    done
}

_stagefs_value() {
    case $prev:$1 in
    --user:*) _stagefs_offer < <(compgen -u) ;;
    --profile:*) _stagefs_offer < <(_stagefs_profiles) ;;
    *:DIR | *:'DIR|URL') _filedir -d ;;
    *:FILE | *:PATH | *:SOCKET) _filedir ;;
    *:*'|'*)
        _stagefs_offer < <(tr '|' '\n' <<<"$1" | grep -vx FILE)
        [[ $1 != *FILE || $cur != [./~]* ]] || _filedir
        ;;
    esac
}

_stagefs() {
    # shellcheck disable=SC2034
    local cur prev words cword split i value
    _init_completion -s || return

    if [[ $cword -eq 1 || ${words[1]} == help ]]; then
        _stagefs_offer < <(_stagefs_commands && printf '%s\n' --help --version)
        return
    fi
    for ((i = 2; i < COMP_CWORD; i++)); do
        if [[ ${COMP_WORDS[i]} == -- && ${words[1]} == @(run|exec|bench) ]]; then
            _command_offset $((i + 1))
            return
        fi
    done

    value=$(_stagefs_options | awk -v option="$prev" '$1 == option { print $2 }')
    if [[ $value ]]; then
        _stagefs_value "$value"
    elif [[ $cur == -* ]]; then
        _stagefs_offer < <(_stagefs_options | cut -d ' ' -f 1)
    elif [[ ${words[1]} == @(umount|status|set) ]]; then
        compopt -o filenames 2>/dev/null
        _stagefs_offer < <(findmnt --list --noheadings --types fuse.stagefs --output TARGET)
    else
        _filedir
    fi
}

complete -F _stagefs stagefs
