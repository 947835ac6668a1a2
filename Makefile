# Every target works alone on a fresh clone: the environment is created in .venv/ when it is first needed.
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.NOTPARALLEL:
.PHONY: all install mpi demo test test-slow test-sanitized test-download lint format bench fuzz clean

PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
# Each test starts several ranks of its own.
PYTEST_JOBS ?= $(shell echo $$(( $(JOBS) < 8 ? $(JOBS) : 8 )))
VENV := $(CURDIR)/.venv
ENVIRONMENT_FILES := environment.yml $(sort $(wildcard requirements/*.txt))
# Named by content, so that a checkout which only changes the files' times installs nothing.
STAMP := .venv/.stamp-$(firstword $(shell cat $(ENVIRONMENT_FILES) | cksum))
TORCH_TESTS := rankwise_torch_tests parallel_tests rpc_tests
CXX_FILES = $(shell find $(wildcard include src tests bench examples) -name '*.cpp' -o -name '*.hpp' | sort)

export PATH := $(VENV)/bin:$(PATH)
export CMAKE_PREFIX_PATH := $(VENV)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

# Libraries unpacked from Debian's packages lie inside the source tree, which CMake leaves out of installed run paths.
RUN_PATH = $(shell for folder in "$(VENV)"/lib/*-linux-gnu*; do test ! -d "$$folder" || echo "-Wl,-rpath,$$folder"; done)

# Clang searches the header folders of the compiler that built the project, except those of its intrinsics.
# Compiler warnings are the build's job, so -w drops them, along with complaints about flags that only GCC knows.
BUILD_CXX = $(shell sed -n 's/^CMAKE_CXX_COMPILER:[A-Z]*=//p' build/CMakeCache.txt)
HEADER_FOLDERS = $(shell LC_ALL=C "$(BUILD_CXX)" -E -v -x c++ /dev/null 2>&1 \
	| sed -n '/<\.\.\.> search starts/,/^End of search/s/^ //p' | grep -Ev '/[0-9.]+/include(-fixed)?$$')
TIDY_FLAGS = -w -Qunused-arguments -nostdlibinc \
	$(foreach folder,$(HEADER_FOLDERS),$(if $(findstring /c++,$(folder)),-isystem,-idirafter)$(folder))

all: $(STAMP)
	$(if $(RUN_PATH),LDFLAGS="$${LDFLAGS:-} $(RUN_PATH)") .venv/bin/python -m pip install -q --no-build-isolation \
		--no-deps -e . -Cbuild-dir=build -Ccmake.define.RANKWISE_DEVELOP=ON

$(STAMP):
	requirements/create_environment.sh
	rm -f .venv/.stamp-*
	touch $@

install: all
	.venv/bin/cmake --install build --prefix "$(PREFIX)"

demo: all
	.venv/bin/rankwise check -n 2 examples/gpt.py
	@echo
	@echo ".venv/bin/rankwise check -n 2 examples/gpt.py --bug"
	@status=0; .venv/bin/rankwise check -n 2 examples/gpt.py --bug || status=$$?; \
		test $$status -eq 1 || { echo "The planted bug should give exit status 1, not $$status." >&2; exit 1; }

# Building and the demo do without it.
mpi: $(STAMP)
	@command -v mpirun >/dev/null || { echo "This needs Open MPI: on Debian, openmpi-bin and libopenmpi-dev." >&2; exit 1; }

test: mpi all
	.venv/bin/cmake --build build --target test_programs
	build/rankwise_tests
	build/shm_thread_tests
	for program in $(TORCH_TESTS); do build/$$program; done
	.venv/bin/python -m pytest -n $(PYTEST_JOBS)

test-slow: mpi all
	.venv/bin/cmake --build build --target test_programs
	.venv/bin/python -m pytest -m slow

# Leaks are looked for only where LibTorch, which never frees its registries, is not loaded.
# Some tests plant a crash, which must reach Rankwise's own handler.
test-sanitized: mpi
	.venv/bin/cmake -S . -B build-sanitized -G Ninja -DRANKWISE_DEVELOP=ON -DRANKWISE_SANITIZE=ON \
		-DPython_EXECUTABLE="$(VENV)/bin/python" $(if $(RUN_PATH),-DCMAKE_EXE_LINKER_FLAGS="$(RUN_PATH)")
	.venv/bin/cmake --build build-sanitized --target rankwise_tests shm_thread_tests $(TORCH_TESTS)
	ASAN_OPTIONS=handle_segv=0:use_sigaltstack=0 build-sanitized/rankwise_tests
	build-sanitized/shm_thread_tests
	for program in $(TORCH_TESTS); do ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 build-sanitized/$$program; done

test-download: all
	.venv/bin/python -m pytest -m download

lint: mpi all
	@echo clang-format
	@.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	@echo clang-tidy
	@.venv/bin/python tools/lint_units.py build $(filter %.cpp,$(CXX_FILES)) \
		| xargs -d '\n' -n 1 -P $(JOBS) .venv/bin/clang-tidy --quiet -p build $(addprefix --extra-arg=,$(TIDY_FLAGS))

format: $(STAMP)
	@echo clang-format
	@.venv/bin/clang-format -i $(CXX_FILES)
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format

# For example: make bench BENCH_ARGS='parity --cases ^ddp'
bench: mpi all
	.venv/bin/cmake --build build --target distance_bench collectives_bench training_bench rpc_bench
	build/distance_bench
	.venv/bin/python bench/collectives.py
	.venv/bin/python bench/training.py
	.venv/bin/python bench/pipeline.py
	.venv/bin/python bench/rpc.py
	.venv/bin/python bench/assert_close.py
	.venv/bin/python bench/launch_cost.py
	.venv/bin/python bench/rank_tests.py
	.venv/bin/python bench/watch_cost.py
	.venv/bin/python bench/triage_speed.py
	.venv/bin/python bench/check_cost.py $(BENCH_ARGS)
	.venv/bin/python bench/mutations.py

# Needs Clang with libFuzzer; docs/diffing.md lists the packages. For example: make fuzz FUZZ_SECONDS=600
fuzz: $(STAMP)
	$(MAKE) -f tests/fuzz/Makefile -j $(JOBS)

# Keeps .venv/, which is slow to make again.
clean:
	rm -rf build build-sanitized dist .mypy_cache .pytest_cache .ruff_cache
	find $(wildcard python tests tools bench examples) -name __pycache__ -prune -exec rm -rf {} +
