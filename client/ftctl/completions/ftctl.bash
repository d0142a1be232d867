# shellcheck shell=bash
# Bash completion for ftctl, which works out the words itself.
_ftctl() {
  local words
  # COMP_WORDS is also cut at = and :, which KEY=VALUE and HOST:PORT hold.
  read -ra words <<<"${COMP_LINE:0:COMP_POINT}"
  [[ ${COMP_LINE:COMP_POINT-1:1} == ' ' ]] && words+=('')
  mapfile -t COMPREPLY < <("$1" --complete "${words[@]:1}" 2>/dev/null)
  [[ ${words[-2]} != --set ]] || compopt -o nospace 2>/dev/null
}
complete -o default -F _ftctl ftctl
