#pragma once

// The names under which the recorder logs what it noticed about a program (Run::fact). Some facts carry a detail.
namespace rankwise::check::facts {

inline constexpr const char* kAsynchronous = "asynchronous";  ///< A collective was started without waiting for it.
inline constexpr const char* kBackend = "backend";            ///< Detail: the backend that --device has replaced.
/// Detail: the iterations that were finished at the first checkpoint, a space, and the line that saved it.
inline constexpr const char* kCheckpoint = "checkpoint";
inline constexpr const char* kClamped = "clamped";  ///< Gradients were clipped by value.
inline constexpr const char* kCompiled = "compiled";
/// Detail: a line for each function that torch.compile has compiled, with a tab before the name of its backend.
inline constexpr const char* kCompiledRegions = "compiled_regions";
/// Detail: the GPUs that the program counted before it started its ranks.
inline constexpr const char* kCountedDevices = "counted_devices";
/// Detail: the integer options that argparse left at their defaults, such as `--epochs=3`, with spaces between them.
inline constexpr const char* kDefaultOptions = "default_options";
/// Detail: the line and the text of the first failed assertion that the program was made to go on after.
inline constexpr const char* kFailedAssertion = "failed_assertion";
/// The program has hooks on gradients, or has given them to NumPy. Either may clip them unseen.
inline constexpr const char* kCustomGradients = "custom_gradients";
inline constexpr const char* kDataParallel = "data_parallel";
inline constexpr const char* kDevice = "device";  ///< Detail: the device type that --device has replaced.
/// The device that --device has replaced was given a seed of its own, which its stand-in lacks.
inline constexpr const char* kDeviceSeed = "device_seed";
inline constexpr const char* kDevices = "devices";  ///< Detail: how a framework's count of devices was changed.
/// Followed by the name of a buffer whose first values were made from random numbers.
inline constexpr const char* kDrawnBuffer = "drawn ";
inline constexpr const char* kDrawsData = "draws_data";
/// The first generator state is from before the optimizer was made, so its draws were no data.
inline constexpr const char* kDrewInSetup = "drew_in_setup";
inline constexpr const char* kDropout = "dropout";
inline constexpr const char* kKeptDropout = "kept_dropout";
/// Detail: the number of model calls after which weights were overwritten, before any backward pass.
inline constexpr const char* kEarlyCalls = "early_calls";
inline constexpr const char* kEnds = "ends";                        ///< The program ends after the recorded steps.
inline constexpr const char* kEndsAfterCalls = "ends_after_calls";  ///< The program only evaluates after them.
inline constexpr const char* kEvaluationsLeftOut = "evaluations_left_out";
/// Detail: the site of a training loader whose DistributedSampler shuffles, and has not been told its epoch.
inline constexpr const char* kFixedShuffle = "fixed_shuffle";
/// Detail: digests of the states of PyTorch's, Python's and NumPy's generators at the first recorded training pass.
inline constexpr const char* kGenerators = "generators";
/// Detail: what the program's graphs hold, "steps" if an optimizer's step was captured and otherwise "modules".
inline constexpr const char* kGraphs = "graphs";
/// The reference took the ranks' data joined along a dimension that is only a guess.
inline constexpr const char* kGuessedJoin = "guessed_join";
/// Detail: the fingerprints of the draws before the first model call, with spaces between them.
inline constexpr const char* kInitialDraws = "initial_draws";
/// Detail: the ranks that must be given the same inputs, with commas between them.
inline constexpr const char* kInputGroup = "input_group";
inline constexpr const char* kJoined = "joined";           ///< The reference took the ranks' batches or draws.
inline constexpr const char* kIdle = "idle";               ///< Detail: the number of model calls that finished no step.
inline constexpr const char* kKernels = "kernels";         ///< Detail: the settings of kernels that were overridden.
inline constexpr const char* kLateUpdate = "late_update";  ///< Weights were copied into place after step().
inline constexpr const char* kLearningRate = "learning_rate";
inline constexpr const char* kLoaded = "loaded";  ///< A resumed run has read a file that the check's runs wrote.
inline constexpr const char* kLoaderDraws = "loader_draws";  ///< A loader has drawn from this process's generators.
inline constexpr const char* kLongInference = "long_inference";
inline constexpr const char* kMetaInit = "meta_init";
inline constexpr const char* kNormError = "norm_error";  ///< Detail: the rounding error of the clipping norm.
inline constexpr const char* kOneRank = "one_rank";
inline constexpr const char* kOtherThreads = "other_threads";
inline constexpr const char* kOverflow = "overflow";  ///< Detail: the loss scale at which a GradScaler overflowed.
/// Detail: the iteration and the site of the first draw that could not be replayed.
inline constexpr const char* kOwnDraws = "own_draws";
inline constexpr const char* kPassesLeftOut = "passes_left_out";
/// Detail: at the first recorded training pass, the last batch's number in its epoch, a space, and its sampler's seed.
inline constexpr const char* kPosition = "position";
/// Followed by the class and line of a kept model that has been called. Detail: its number in those calls.
inline constexpr const char* kNumberOfModel = "model ";
/// Followed by a model's class and line: between two steps, the program has computed with its kept parameters.
inline constexpr const char* kReadBetweenSteps = "read ";
inline constexpr const char* kRecomputes = "recomputes";  ///< Activation checkpointing has computed something again.
/// The reference has evaluated joined batches, whose samples may be in another order than one process has them.
inline constexpr const char* kReordered = "reordered";
/// The log begins at a checkpoint, or at the first training pass of a run that should have loaded one.
inline constexpr const char* kResumed = "resumed";
inline constexpr const char* kRanksAdvice = "ranks_advice";  ///< Detail: how to compare a framework's ranks with one.
inline constexpr const char* kSameDraws = "same_draws";      ///< Detail: a site at which other samples got equal noise.
inline constexpr const char* kScaleAdvice = "scale_advice";  ///< Detail: a framework's setting that scales gradients.
/// Detail: the steps that each scheduler had taken at the first recorded training pass.
inline constexpr const char* kSchedule = "schedule";
inline constexpr const char* kSetsEpoch = "sets_epoch";  ///< The program has called DistributedSampler.set_epoch.
inline constexpr const char* kSeed = "seed";             ///< Logged by Python programs only.
inline constexpr const char* kSharedDevices = "shared_devices";    ///< Detail: the GPUs that several ranks shared.
inline constexpr const char* kSharingBackend = "sharing_backend";  ///< Detail: the backend that ours replaced for that.
/// Detail: the line at which the program first runs an operator on a second stream of a device.
inline constexpr const char* kStreams = "streams";
inline constexpr const char* kTf32 = "tf32";  ///< Products or convolutions of float32 tensors may use TF32.
inline constexpr const char* kUndelayable = "undelayable";  ///< Detail: a device type whose streams cannot sleep.
/// Detail, one a line: a step, and the parameters whose gradients in it still held those of the step before.
inline constexpr const char* kUncleared = "uncleared";
/// Detail: the parameters and buffers that were never written, one a line.
inline constexpr const char* kUninitialised = "uninitialised";
inline constexpr const char* kUnseeded = "unseeded";
/// Followed by the name of a tensor that only an optimizer holds. Detail: the program's variable or attribute for it.
inline constexpr const char* kVariableOf = "variable of ";

}  // namespace rankwise::check::facts

// The values of StepEvent::kind: what the recorder took for the end of a step.
namespace rankwise::check::step_kinds {

inline constexpr const char* kOptimizer = "optimizer";
inline constexpr const char* kBackward = "backward";
inline constexpr const char* kCall = "call";

}  // namespace rankwise::check::step_kinds
