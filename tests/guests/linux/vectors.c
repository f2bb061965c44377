/* Fills the AVX registers, and AVX-512's if there are any, prints "holding" and spins. After SIGUSR1 it prints whether
 * they are still the same. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define LOW "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define HIGH "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"

static char before[32][64];
static char after[32][64];
static volatile sig_atomic_t woken;

static void wake(int number)
{
	woken = number;
}

/* One statement, with the write(2) in it, so that no other code uses the registers meanwhile. */
static void hold(int wide)
{
	static const char message[] = "holding\n";
	uint64_t call = 1;

	__asm__ volatile(".irp n," LOW "; vmovdqu 64 * \\n(%[before]), %%ymm\\n; .endr\n"
			 "test %[wide], %[wide]; jz 1f\n"
			 ".irp n," HIGH "; vmovdqu64 64 * \\n(%[before]), %%zmm\\n; .endr\n"
			 "1: syscall\n"
			 "2: cmpl $0, %[woken]; je 2b\n"
			 ".irp n," LOW "; vmovdqu %%ymm\\n, 64 * \\n(%[after]); .endr\n"
			 "test %[wide], %[wide]; jz 3f\n"
			 ".irp n," HIGH "; vmovdqu64 %%zmm\\n, 64 * \\n(%[after]); .endr\n"
			 "3:"
			 : "+a"(call)
			 : "D"(1), "S"(message), "d"(sizeof(message) - 1), [before] "r"(before), [after] "r"(after),
			   [wide] "r"(wide), [woken] "m"(woken)
			 : "rcx", "r11", "memory", "cc");
}

int main(void)
{
	int wide = __builtin_cpu_supports("avx512f");

	if (!__builtin_cpu_supports("avx")) {
		puts("no AVX");
		return 1;
	}
	for (int i = 0; i < (wide ? 32 : 16); i++)
		snprintf(before[i], sizeof(before[i]), "lower half of %02dupper half, %02d%s", i, i,
			 i < 16 ? "" : ", which has 512 bits in all");
	signal(SIGUSR1, wake);
	hold(wide);
	puts(memcmp(before, after, sizeof(before)) ? "changed" : "kept");
	return 0;
}
