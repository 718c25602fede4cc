# Checks on the C core that pytest can't make. docs/native.md lists the tools that they need.
BUILD ?= ../../build/checks
PYTHON ?= python3
CLANG ?= clang
ARM_CC ?= aarch64-linux-gnu-gcc
QEMU ?= qemu-aarch64
FUZZ_SECONDS ?= 600

CORE := $(notdir $(basename $(wildcard ../core/*.c)))
MODULE := $(notdir $(basename $(wildcard ../python/*.c)))
HEADERS := $(wildcard *.h ../core/*.h ../python/*.h) Makefile
vpath %.c ../core ../python

# The last four are in the flags that PostgreSQL builds extensions with.
COMMON := -std=c11 -I../core -Wall -Wextra -Werror -Wshadow \
	-Wdeclaration-after-statement -Wmissing-prototypes -Wpointer-arith -Wvla
PYTHON_INCLUDE = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all

# Each flavour of the build has a folder and a compiler command.
FLAVOURS := warnings arm constant-time fuzz
compile_warnings = $(CC) -O2 -isystem $(PYTHON_INCLUDE)
compile_arm = $(ARM_CC) -O2
compile_constant-time = $(CC) -O3 -gdwarf-4 -DAM_CHECK_CONSTANT_TIME
# Sanitized rounds take minutes to compile if unrolled, and their coverage tells the fuzzer nothing.
compile_fuzz = $(CLANG) $(SANITIZE) -DAM_NO_UNROLL \
	$(if $(filter aes_% sha1_% sha256 paths,$*),,-fsanitize=fuzzer-no-link)

objects = $(patsubst %,$(BUILD)/$(1)/%.o,$(CORE) $(2))

define flavour
$(BUILD)/$(1)/%.o: %.c $(HEADERS)
	@mkdir -p $$(@D)
	@$$(compile_$(1)) $(COMMON) -c $$< -o $$@
endef

.PHONY: all warnings arm constant-time fuzz fuzz-pgp fuzz-envelope fuzz-batch clean
.SECONDARY:

all: warnings arm constant-time

$(foreach name,$(FLAVOURS),$(eval $(call flavour,$(name))))

warnings: $(call objects,warnings,$(MODULE))
	@echo "no warnings from $(CC)"

arm: $(call objects,arm,agreement writer)
	@$(ARM_CC) -static $^ -o $(BUILD)/arm/agreement
	$(QEMU) -cpu max $(BUILD)/arm/agreement armv8

constant-time: $(call objects,constant-time,constant_time)
	@$(CC) $^ -o $(BUILD)/$@/check
	valgrind --quiet --error-exitcode=1 $(BUILD)/$@/check

fuzz: fuzz-pgp fuzz-envelope fuzz-batch

fuzz-pgp fuzz-envelope fuzz-batch: fuzz-%: $(BUILD)/fuzz/fuzz_%
	@mkdir -p $<.corpus
	$< -max_total_time=$(FUZZ_SECONDS) -max_len=4096 -len_control=0 -timeout=20 \
		-print_final_stats=1 -artifact_prefix=$<- $<.corpus

$(BUILD)/fuzz/fuzz_pgp $(BUILD)/fuzz/fuzz_envelope $(BUILD)/fuzz/fuzz_batch: %: %.o $(call objects,fuzz,writer)
	@$(CLANG) $(SANITIZE) -fsanitize=fuzzer $^ -o $@

clean:
	rm -rf $(BUILD)
