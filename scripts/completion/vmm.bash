# shellcheck shell=bash
# Completion of vmm for bash. The options come from the executable's own --help.

_vmm_candidates() {
	local vmm=${COMP_WORDS[0]} subcommand=() word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
	[[ $COMP_CWORD = 1 || ${COMP_WORDS[1]} = -* ]] || subcommand=("${COMP_WORDS[1]}")
	[[ " ${COMP_WORDS[*]:0:COMP_CWORD} " != *" -- "* ]] || return 0
	if [[ $word = -* ]]; then
		"$vmm" "${subcommand[@]}" --help 2>/dev/null | grep -E '^ +-' | cut -c1-32 | grep -oE -- '--[a-z][a-z0-9-]+'
		return
	fi
	case ${subcommand[*]},$previous in
	,-*) ;;
	,*) echo run template exec cp ps logs wait stop image jail snapshot doctor ;;
	*,--net) echo none user tap: ;;
	*,--root-device) echo auto pmem block ;;
	*,--pull) echo missing always never ;;
	image,image) echo build pull list remove ;;
	snapshot,snapshot) echo inspect merge ;;
	exec,exec | stop,* | logs,* | wait,*) "$vmm" ps --quiet 2>/dev/null ;;
	esac
}

_vmm() {
	local word
	COMPREPLY=()
	for word in $(_vmm_candidates); do
		[[ $word != "${COMP_WORDS[COMP_CWORD]}"* ]] || COMPREPLY+=("$word")
	done
}

complete -o default -F _vmm vmm
