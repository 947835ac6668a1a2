# Run from the repository's root by `make fuzz`. It uses the system's Clang and libraries, and none of the main build.
FUZZ_CXX ?= $(firstword $(shell command -v clang++) $(lastword $(wildcard /usr/bin/clang++-*)) clang++)
FUZZ_SECONDS ?= 60
OUT := build/fuzz
FLAGS := -std=c++20 -O1 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all \
	-D_GLIBCXX_ASSERTIONS -Isrc

# One line for each target. NAME_fuzz.cpp is its entry point, and seeds.py writes its first inputs.
SOURCES_tensor_files := $(wildcard src/tensor/*.cpp) $(addprefix src/checkpoint/,format.cpp open.cpp pickles.cpp)
SOURCES_logs := $(wildcard src/triage/*.cpp) \
	$(addprefix src/blame/,account.cpp first_failure.cpp stack_dump.cpp stall.cpp testimony.cpp traceback.cpp) \
	$(addprefix src/report/,escape.cpp json.cpp link_table.cpp report.cpp text.cpp wording.cpp)

FUZZ_TARGETS ?= $(patsubst SOURCES_%,%,$(filter SOURCES_%,$(.VARIABLES)))
objects_of = $(patsubst %.cpp,$(OUT)/%.o,$(SOURCES_$(1)) tests/fuzz/$(1)_fuzz.cpp)

.PHONY: run
.SECONDARY:
.SECONDEXPANSION:
run: $(addprefix run-,$(FUZZ_TARGETS))

run-%: $(OUT)/%_fuzz
	.venv/bin/python tests/fuzz/seeds.py $* $(OUT)/corpus/$*
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=256 -max_len=8192 -print_final_stats=1 \
		-artifact_prefix=$(OUT)/ $(OUT)/corpus/$*

$(OUT)/%_fuzz: $$(call objects_of,$$*)
	$(FUZZ_CXX) $(FLAGS) -fsanitize=fuzzer $^ -lexpat -lfmt -lre2 -lz -lzip -o $@

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	$(FUZZ_CXX) $(FLAGS) -fsanitize=fuzzer-no-link -MMD -MP -c $< -o $@

-include $(wildcard $(OUT)/*/*/*.d)
