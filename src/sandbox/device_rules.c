/* Cgroup v2 has no files for access to devices: it asks a BPF program, which sees a struct bpf_cgroup_dev_ctx. */
#include "sandbox/container.h"

enum { VERDICT = BPF_REG_0, CONTEXT, TYPE, ACCESS, MAJOR, MINOR };

#define ALL_ACCESS (VMM_DEVICE_MKNOD | VMM_DEVICE_READ | VMM_DEVICE_WRITE)

static struct bpf_insn instruction(uint8_t code, uint8_t target, int32_t value)
{
	struct bpf_insn made = { .code = code, .imm = value };

	made.dst_reg = target & 0xfU;
	return made;
}

static struct bpf_insn load(uint8_t target, size_t offset)
{
	struct bpf_insn made = instruction(BPF_LDX | BPF_MEM | BPF_W, target, 0);

	made.src_reg = CONTEXT;
	made.off = (int16_t)offset;
	return made;
}

static struct bpf_insn *decide(struct bpf_insn *next, bool allow)
{
	*next++ = instruction(BPF_ALU64 | BPF_MOV, VERDICT, allow);
	*next++ = instruction(BPF_JMP | BPF_EXIT, 0, 0);
	return next;
}

/* A rule allows an access that lies wholly within its own, and denies one that touches it. */
static struct bpf_insn *compile_rule(struct bpf_insn *start, const struct vmm_device_rule *rule)
{
	int32_t access = (int32_t)(rule->access & ALL_ACCESS);
	struct bpf_insn *next = start;

	if (rule->type)
		*next++ = instruction(BPF_JMP | BPF_JNE, TYPE,
				      S_ISBLK(rule->type) ? BPF_DEVCG_DEV_BLOCK : BPF_DEVCG_DEV_CHAR);
	if (rule->major >= 0)
		*next++ = instruction(BPF_JMP | BPF_JNE, MAJOR, rule->major);
	if (rule->minor >= 0)
		*next++ = instruction(BPF_JMP | BPF_JNE, MINOR, rule->minor);
	*next++ = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MOV | BPF_X, .dst_reg = VERDICT, .src_reg = ACCESS };
	*next++ = instruction(BPF_ALU64 | BPF_AND, VERDICT, rule->allow ? ~access : access);
	*next++ = instruction(BPF_JMP | (rule->allow ? BPF_JNE : BPF_JEQ), VERDICT, 0);
	next = decide(next, rule->allow);
	for (struct bpf_insn *test = start; test < next - 2; test++)
		if (BPF_CLASS(test->code) == BPF_JMP)
			test->off = (int16_t)(next - test - 1);
	return next;
}

size_t device_rules_compile(const struct vmm_device_rule *rules, size_t count, struct bpf_insn *program)
{
	struct bpf_insn *next = program;

	*next++ = load(TYPE, offsetof(struct bpf_cgroup_dev_ctx, access_type));
	*next++ = instruction(BPF_ALU64 | BPF_AND, TYPE, UINT16_MAX);
	*next++ = load(ACCESS, offsetof(struct bpf_cgroup_dev_ctx, access_type));
	*next++ = instruction(BPF_ALU64 | BPF_RSH, ACCESS, 16);
	*next++ = load(MAJOR, offsetof(struct bpf_cgroup_dev_ctx, major));
	*next++ = load(MINOR, offsetof(struct bpf_cgroup_dev_ctx, minor));
	while (count)
		next = compile_rule(next, &rules[--count]);
	return (size_t)(decide(next, true) - program);
}
