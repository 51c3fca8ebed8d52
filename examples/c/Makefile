# PREFIX is the folder that holds include/ and lib/: the unpacked tarball, or the Python package.
PREFIX ?= ../..
CFLAGS ?= -O2 -Wall -Wextra

check: check.c device.c safetensors.c common.h device.h safetensors.h
	$(CC) -std=c99 $(CFLAGS) -I"$(PREFIX)/include" $(filter %.c,$^) -o $@ \
		-L"$(PREFIX)/lib" -Wl,-rpath,"$$(cd "$(PREFIX)/lib" && pwd)" -lbitfold -ldl -lm
