#pragma once

#include <functional>
#include <memory>
#include <tuple>

#include "check/record/tensor_writer.hpp"
#include "check/trace/reader.hpp"
#include "check/trace/settings.hpp"
#include "check/trace/writer.hpp"

// The one recorder of Python and C++ programs. It alone builds keys, names event fields and applies caps and globs.
namespace rankwise::check {

/// The hooks that feed a recorder: those of the Python package, or those of the C++ runtime.
struct Frontend {
  /// Selects the glob syntax, and the facts and call flags that the frontend can supply.
  bool is_python = false;
  /// Called at the first event, when the process knows its rank.
  std::function<std::pair<int, int>()> rank_and_world;
  /// Must end the process after a failed write: the program might catch an exception and leave a hole in its trace.
  std::function<void(const std::string& message)> fail;
};

/// A module call in progress. The frontend sets its flags before `end_call`.
struct ActiveCall : CallEvent {
  std::string key;
  bool has_children = false;
};

struct SavedFile {
  int number = 0;  ///< Counts the files of one rank.
  std::string path;
  std::string source;
  int finished_iterations = 0;
};

/// Writes one rank's events and tensors to a trace. Not thread-safe.
class Recorder {
 public:
  /// Python programs have one step counter for all their models. C++ programs have one for each.
  static constexpr int kAllModels = -1;

  Recorder(RecordSettings settings, Frontend frontend);
  /// Null unless `rankwise check` or `rankwise record` started this process.
  static std::unique_ptr<Recorder> from_environment(Frontend frontend);

  [[nodiscard]] const RecordSettings& settings() const { return settings_; }
  /// Rank 0 of 1 until the log is open.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world() const { return world_; }
  [[nodiscard]] bool is_open() const { return log_.has_value(); }
  [[nodiscard]] bool has_ended() const { return has_ended_; }

  // ---- Iterations and steps

  [[nodiscard]] int iteration() const { return iteration_; }
  [[nodiscard]] bool is_unclipped_iteration() const { return iteration_ == settings_.unclipped_iteration; }
  void next_iteration();
  int step() { return steps_[kAllModels]; }
  bool is_last_step();
  void next_step(int model = kAllModels) { ++steps_[model]; }
  /// Whether every model that has stepped has taken all the steps asked for.
  [[nodiscard]] bool has_all_steps() const;

  // ---- Globs and caps. Passes are counted per iteration, for the module that `owner` and `name` identify.

  /// A glob selects the modules and parameters that it matches, and everything below them.
  [[nodiscard]] bool selects(const std::string& name, const std::vector<std::string>& aliases = {}) const;
  [[nodiscard]] bool selects_outputs(const ActiveCall& call) const;
  /// Counts an outermost call, or a mark if `owner` is -1. Returns whether to record it.
  bool admit_pass(std::int64_t owner, const std::string& name, bool training);
  bool admit_batch();
  /// Counts a forward pass or a pipeline schedule. Returns whether the program has run too long without a step.
  bool stops_at_pass(std::int64_t owner, bool has_trained);
  /// Counts a call made while looking ahead. Returns whether the program has run too long without ending.
  bool stops_looking_ahead(std::int64_t owner, bool training);
  /// Announces the initial weights that follow, by whose size small tensors are told from large ones. Fails unless the
  /// disk has room for them, and for all steps of the `trained` ones.
  void expect_weights(const std::vector<LocalTensor>& trained, const std::vector<LocalTensor>& frozen);
  /// Logs the tensors that are still on their devices, unless streams are delayed. Returns whether any had changed.
  bool flush();

  // ---- Observations. A tensor is not logged again while its key has the same bits.

  void record_model(int model, const std::string& type);
  /// A `model` of -1 makes the call a mark. `parent` is null for an outermost call.
  ActiveCall begin_call(int model, const std::string& name, const ActiveCall* parent);
  void end_call(const ActiveCall& call, const std::string& type, const std::set<int>& sources, bool grad);
  /// An input or output of a call. `computed` says that it has an autograd history.
  void record_activation(Role role, const ActiveCall& call, const std::string& slot, const LocalTensor& values,
                         bool computed);
  /// Notes that a backward pass has reached an output of `call`.
  void record_backward(const ActiveCall& call, const std::string& source = "");
  void record_output_gradient(const ActiveCall& call, const std::string& slot, const LocalTensor& values,
                              bool is_in_loss = false);

  void record_initial_weight(int model, const std::string& name, const std::vector<std::string>& aliases,
                             const LocalTensor& values, const std::string& origin = "");
  /// The name under which a replay file gives this rank's initial value of a parameter.
  [[nodiscard]] std::string replay_key(int model, const std::string& name) const;
  /// The same for a buffer's value in this iteration.
  [[nodiscard]] std::string replay_key_of_buffer(int model, const std::string& name, const std::string& slot) const;
  /// `values` is empty for a gradient that is None. `unclipped` marks the values from before clipping.
  void record_gradient(int model, const std::string& name, bool held, bool unclipped,
                       const std::optional<LocalTensor>& values);
  /// Logs, once, a parameter that an optimizer holds and that needs no gradient.
  void record_frozen(int model, const std::string& name);
  /// A named tensor of any kind, such as an updated weight. Returns whether it is new in this iteration or has changed.
  bool record_state(Role role, int model, const std::string& name, bool held, const LocalTensor& values);
  /// State that outlasts a step, logged only if its bits are not those that were last logged. See Role for the fields.
  void record_lasting(Role role, int model, const std::string& name, const std::string& slot, bool held,
                      const LocalTensor& values);
  void record_saved(const SavedFile& file, const std::string& entry, const LocalTensor& values);
  void record_number(const NumberEvent& number);
  /// Notes a file that the program could resume from, and tells the other ranks if they are to stop after it.
  void note_checkpoint(int finished_iterations, const std::string& source);
  void record_step(const std::string& kind, const std::optional<std::vector<double>>& learning_rates,
                   int model = kAllModels, const decltype(StepEvent::hyperparameters)& hyperparameters = {});
  void record_unstepped(const std::vector<std::string>& optimizers);

  /// A tensor that replaces no earlier one, of a role that only the rules and the replay read. See Role for the fields.
  void record_for_rules(Role role, int model, const std::string& name, int call, const std::string& slot,
                        const LocalTensor& values);

  void record_batch_tensor(const std::string& batch, const std::string& slot, const LocalTensor& values);
  void record_batch(const BatchEvent& batch);
  void record_epoch_end(const std::string& batch);

  /// Only the first detail of each fact is kept. In Python, facts wait until another event opens the log.
  void note_fact(const std::string& name, const std::string& detail = "");
  /// Notes, once, something that cannot be read. A `trained` parameter rules out a passing verdict.
  void note_unchecked(const std::string& name, const std::string& reason, bool trained);

  /// Logs the end, once. `stopped` says that the program would have gone on.
  void end(bool stopped);
  /// Tells the driver to end a job whose launcher would wait for the stopped ranks, or take them for failed ones.
  void request_job_end() const;

  // ---- Seeds of a noise run. They depend on the iteration and the name alone, so a recomputation gets the same noise.

  [[nodiscard]] std::uint64_t output_seed(const ActiveCall& call, const std::string& slot, bool of_gradient) const;
  [[nodiscard]] std::uint64_t gradient_seed(int model, const std::string& name, bool unclipped,
                                            std::optional<std::int64_t> block) const;

  /// While set, the program runs on after its last step and nothing is logged.
  bool is_looking_ahead = false;
  /// While set, RecordSettings::first_iteration has not begun, and only facts and models are logged.
  bool is_waiting = false;

 private:
  enum class Counter : std::uint8_t { kPass, kTraining, kEvaluation, kCall, kNumber };

  int count(Counter counter, std::int64_t owner, const std::string& name = "");
  [[nodiscard]] int logged_iteration() const { return iteration_ - std::max(0, settings_.first_iteration); }
  [[nodiscard]] std::filesystem::path checkpoint_marker(int step) const;
  [[nodiscard]] std::string key_of(std::string_view kind, int model, const std::string& name) const;
  [[nodiscard]] std::uint64_t seed_of(const std::string& key) const;
  void open();
  template <typename Action>
  auto with_log(const Action& action);
  void append(const char* kind, nlohmann::json fields);
  /// Logs nothing if the last tensor of `series`, which by default is `key`, had the same bits.
  bool append_tensor(Role role, const std::string& key, nlohmann::json fields, const LocalTensor& values,
                     const std::string& series = "");
  bool write_tensor(const TensorToWrite& tensor);
  bool write_postponed();
  void require_space_for_steps(std::uintmax_t other_bytes);

  RecordSettings settings_;
  Frontend frontend_;
  TensorWriter tensors_;
  std::optional<EventLog> log_;
  int rank_ = 0;
  int world_ = 1;
  int iteration_ = 0;
  int calls_ = 0;
  int batches_ = 0;
  int tensors_for_rules_ = 0;
  bool has_ended_ = false;
  std::map<int, int> steps_;
  std::map<std::tuple<Counter, std::int64_t, std::string>, int> counts_;  ///< Of this iteration.
  std::set<std::vector<std::string>> logged_once_;
  std::vector<std::pair<std::string, std::string>> early_facts_;
  std::vector<std::function<bool()>> postponed_;  ///< The writes that would have waited for a device.
  std::uintmax_t bytes_of_step_ = 0;  ///< What a step is known to store: gradients, weights and the first pass.
  bool has_seen_training_pass_ = false;
  std::uintmax_t bytes_of_pass_ = 0;
  std::int64_t unread_elements_ = 0;
};

}  // namespace rankwise::check
