/* A container's seccomp profile, which libseccomp turns into the BPF that the guest installs. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <seccomp.h>
#include <string.h>
#include <sys/mman.h>

#include "base/fd.h"
#include "container/spec.h"

#define ARGUMENTS 6
#define FIRST_COMMON_CALL 424 /* from here on, every architecture numbers its calls alike */

/* clang-format off */
const struct word spec_seccomp_actions[] = {
	WORD(SCMP_ACT_ALLOW), { "SCMP_ACT_ERRNO", SCMP_ACT_ERRNO(0) }, WORD(SCMP_ACT_KILL), WORD(SCMP_ACT_KILL_PROCESS),
	WORD(SCMP_ACT_KILL_THREAD), WORD(SCMP_ACT_LOG), { "SCMP_ACT_TRACE", SCMP_ACT_TRACE(0) }, WORD(SCMP_ACT_TRAP),
	{ "", 0 },
};

const struct word spec_seccomp_operators[] = {
	WORD(SCMP_CMP_EQ), WORD(SCMP_CMP_GE), WORD(SCMP_CMP_GT), WORD(SCMP_CMP_LE), WORD(SCMP_CMP_LT),
	WORD(SCMP_CMP_MASKED_EQ), WORD(SCMP_CMP_NE), { "", 0 },
};
/* clang-format on */

struct profile {
	scmp_filter_ctx context;
	uint32_t otherwise;
	int newest_call;
};

static uint32_t read_action(struct node action, struct node code)
{
	uint32_t value = node_choose(action, spec_seccomp_actions, "an action that the guest supports");

	if (value == SCMP_ACT_ERRNO(0) || value == SCMP_ACT_TRACE(0))
		return value | (uint32_t)node_integer(code, 0, 4094, EPERM);
	return value;
}

/* Returns whether one argument is compared twice. */
static bool read_comparisons(struct node list, struct scmp_arg_cmp *comparisons)
{
	uint64_t found = 0;
	bool repeats = false;

	for (size_t i = 0; i < node_length(list); i++) {
		struct node item = node_at(list, i);
		struct scmp_arg_cmp *comparison = &comparisons[i];

		comparison->arg = (uint32_t)node_integer(node_get(item, "index"), 0, ARGUMENTS - 1, 0);
		comparison->op = node_choose(node_get(item, "op"), spec_seccomp_operators, "a comparison");
		comparison->datum_a = node_u64(node_get(item, "value"), 0);
		comparison->datum_b = node_u64(node_get(item, "valueTwo"), 0);
		repeats |= (found & BIT(comparison->arg)) != 0;
		found |= BIT(comparison->arg);
	}
	return repeats;
}

/* As in runc, comparisons of one argument are alternatives, and a call that libseccomp does not know is left out. */
static void add_rule(struct profile *profile, struct node rule)
{
	struct node names = node_get(rule, "names"), list = node_get(rule, "args");
	uint32_t action = read_action(node_get(rule, "action"), node_get(rule, "errnoRet"));
	uint32_t count = (uint32_t)node_length(list);
	struct scmp_arg_cmp *comparisons = reader_allocate(rule.reader, count, sizeof(*comparisons));
	bool are_alternatives = read_comparisons(list, comparisons);

	for (size_t i = 0; i < node_length(names); i++) {
		const char *name = node_required_text(node_at(names, i));
		int call = seccomp_syscall_resolve_name(name), result = 0;

		profile->newest_call = call > profile->newest_call ? call : profile->newest_call;
		if (call == __NR_SCMP_ERROR || action == profile->otherwise)
			continue;
		for (uint32_t j = 0; j < (are_alternatives ? count : 1) && !result; j++)
			result = seccomp_rule_add_array(profile->context, action, call, are_alternatives ? 1 : count,
							comparisons + j);
		if (result < 0)
			node_refuse(rule, "cannot add the rule for %s: %s", name, error_text(-result));
	}
}

/* The guest runs nothing but these. */
static void add_architectures(const struct profile *profile, struct node list)
{
	for (size_t i = 0; i < node_length(list); i++)
		if (!strcmp(node_required_text(node_at(list, i)), "SCMP_ARCH_X86"))
			seccomp_arch_add(profile->context, SCMP_ARCH_X86);
}

/* A C library falls back from a new call only at ENOSYS, which so is the answer to those that are newer than a profile
 * that refuses by default. */
static size_t write_preamble(const struct profile *profile, struct sock_filter *code)
{
	uint32_t last =
		(uint32_t)(profile->newest_call < FIRST_COMMON_CALL ? FIRST_COMMON_CALL - 1 : profile->newest_call);
	const struct sock_filter preamble[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, last, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
	};

	if ((profile->otherwise & SECCOMP_RET_ACTION_FULL) != SECCOMP_RET_ERRNO)
		return 0;
	memcpy(code, preamble, sizeof(preamble));
	return sizeof(preamble);
}

static void export(const struct profile *profile, struct vmm_container *container, struct node node)
{
	const size_t room = BPF_MAXINSNS * sizeof(struct sock_filter);
	char *code = reader_allocate(node.reader, room, 1);
	AUTO_CLOSE int fd = code ? memfd_create("seccomp", MFD_CLOEXEC) : -1;
	size_t start = code ? write_preamble(profile, (void *)code) : 0;
	uint64_t size;

	if (fd < 0 || seccomp_export_bpf(profile->context, fd) < 0 || fd_size(fd, &size) < 0)
		node_refuse(node, "cannot compile the profile");
	else if (size > room - start || fd_read_at(fd, code + start, size, 0) < 0)
		node_refuse(node, "the profile needs more than Linux's %d instructions", BPF_MAXINSNS);
	else
		container->seccomp_size = start + size;
	container->seccomp = code;
}

void spec_read_seccomp(struct vmm_container *container, struct node node)
{
	struct node rules = node_get(node, "syscalls");
	struct profile profile = { 0 };

	if (node_is_blank(node))
		return;
	profile.otherwise = read_action(node_get(node, "defaultAction"), node_get(node, "defaultErrnoRet"));
	node_refuse_unless_blank(node_get(node, "listenerPath"), "the guest cannot reach a listener on the host");
	profile.context = node.reader->result ? NULL : seccomp_init(profile.otherwise);
	if (!profile.context) {
		node_refuse(node, "cannot compile the profile");
		return;
	}
	add_architectures(&profile, node_get(node, "architectures"));
	for (size_t i = 0; i < node_length(rules); i++)
		add_rule(&profile, node_at(rules, i));
	export(&profile, container, node);
	seccomp_release(profile.context);
}
