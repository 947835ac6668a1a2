# In the order of a check's data.
rankwise_folder(check/trace rankwise_tensor_io rankwise_tensor_sketch rankwise_xxhash)
rankwise_folder(check/steps rankwise_tensor_sketch rankwise_report)
rankwise_folder(check/record rankwise_check_trace rankwise_check_steps rankwise_tensor_compare rankwise_tensor_aten)
rankwise_folder(check/align rankwise_check_trace rankwise_tensor_compare rankwise_report)
rankwise_folder(check/replay rankwise_check_align)
rankwise_folder(check/noise rankwise_check_align)
rankwise_folder(check/judge rankwise_check_noise rankwise_tensor_diagnose)
rankwise_folder(check/explain rankwise_check_judge)
rankwise_folder(check/rules rankwise_check_noise)
rankwise_folder(check/watch rankwise_check_rules rankwise_check_steps rankwise_failure_run)
rankwise_folder(check/driver rankwise_check_explain rankwise_check_replay rankwise_check_watch
                rankwise_tensor_checkpoint rankwise_operators)

set_source_files_properties(record/perturb.cpp PROPERTIES COMPILE_OPTIONS -O3)
