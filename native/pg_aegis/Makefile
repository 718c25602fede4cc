EXTENSION = pg_aegis
MODULE_big = pg_aegis
DATA = $(wildcard pg_aegis--*.sql)
PGFILEDESC = "pg_aegis - AEGIS encryption for columns"

CORE = ../core
OWN_OBJS = $(patsubst %.c,%.o,$(wildcard *.c))
CORE_OBJS = $(patsubst $(CORE)/%.c,core_%.o,$(wildcard $(CORE)/*.c))
OBJS = $(OWN_OBJS) $(CORE_OBJS)

# PostgreSQL's own headers and calling conventions leave parameters unused.
PG_CFLAGS = -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
PG_CPPFLAGS = -iquote $(CORE) -isystem $(includedir_server)

# Bitcode needs clang, and JIT has nothing to gain from inlining a cipher.
override with_llvm = no

PG_CONFIG ?= pg_config
PGXS := $(shell "$(PG_CONFIG)" --pgxs)
include $(PGXS)

# The server may have been built by a newer compiler than this one, with more warnings.
override CFLAGS := $(filter-out -Wmissing-variable-declarations,$(CFLAGS))

$(OWN_OBJS): $(wildcard *.h)
$(OBJS): $(wildcard $(CORE)/*.h)

core_%.o: $(CORE)/%.c
	$(CC) $(CFLAGS) $(CPPFLAGS) -O3 -fvisibility=hidden -Wno-declaration-after-statement -c -o $@ $<
