# Run from the repository's root by `make fuzz`. The fuzzers use the system's Clang and libraries, and none of the main build.
FUZZ_CXX ?= $(firstword $(shell command -v clang++) $(lastword $(wildcard /usr/bin/clang++-*)) clang++)
FUZZ_SECONDS ?= 60
OUT := build/fuzz
FLAGS := -std=c++20 -O1 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all \
	-D_GLIBCXX_ASSERTIONS -DRANKWISE_SOURCE_PACKAGE='"python/rankwise"' -DRANKWISE_PYTHON_NAME='"python3"' -Isrc

# One line for each target, with the folders of src/ that it links. NAME_fuzz.cpp is its entry point, and seeds.py writes
# its first inputs.
FOLDERS_tensor_files := base process process/sandbox tensor tensor/checkpoint tensor/io
FOLDERS_logs := base failure/blame failure/logs failure/logs/* report

FUZZ_TARGETS ?= $(patsubst FOLDERS_%,%,$(filter FOLDERS_%,$(.VARIABLES)))
objects_of = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard $(patsubst %,src/%/*.cpp,$(FOLDERS_$(1)))))

.PHONY: run
.SECONDARY:
.SECONDEXPANSION:
run: $(addprefix run-,$(FUZZ_TARGETS))

run-%: $(OUT)/%_fuzz
	.venv/bin/python tests/fuzz/seeds.py $* $(OUT)/corpus/$*
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=256 -max_len=8192 -print_final_stats=1 \
		-artifact_prefix=$(OUT)/ $(OUT)/corpus/$*

# An archive, so that the linker leaves out the sources that need further folders.
$(OUT)/%.a: $$(call objects_of,$$*)
	rm -f $@ && ar qcs $@ $^

$(OUT)/%_fuzz: $(OUT)/tests/fuzz/%_fuzz.o $(OUT)/%.a
	$(FUZZ_CXX) $(FLAGS) -fsanitize=fuzzer $^ -lpugixml -lfmt -lre2 -lz -lzip -o $@

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	$(FUZZ_CXX) $(FLAGS) -fsanitize=fuzzer-no-link -MMD -MP -c $< -o $@

-include $(wildcard $(addprefix $(OUT)/,*/*/*.d */*/*/*.d */*/*/*/*.d))
