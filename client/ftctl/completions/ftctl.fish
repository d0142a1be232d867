# Fish completion for ftctl, which works out the words itself.
function __ftctl_words
    set -l current (commandline -ct)
    ftctl --complete (commandline -opc)[2..] "$current" 2>/dev/null
end
complete -c ftctl -n '__ftctl_words | string length -q' -f -a '(__ftctl_words)'
