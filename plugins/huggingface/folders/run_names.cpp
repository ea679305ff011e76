#include "run_names.hpp"

#include <array>
#include <shardwright/text.hpp>

#include "file_names.hpp"

namespace shardwright::huggingface {
namespace {

constexpr std::size_t max_step_digits = 17;

std::string bare_name(const Location& path) {
  return lower((is_directory_quietly(path) ? path.filename() : path.stem()).native());
}

}  // namespace

bool is_directory_quietly(const Location& path) {
  std::error_code unreadable;
  return is_directory(path, unreadable);
}

std::optional<std::int64_t> step_in(const Location& path) {
  const std::string name = bare_name(path);
  const std::string digits = name.substr(name.find_last_not_of("0123456789") + 1);
  // The parts of one save are numbered too.
  const bool is_part = name_fits(name, {"*rank[-_0-9]*", "*shard[-_0-9]*", "*part[-_0-9]*", "*-of-*"});
  const bool is_step = digits == name || name_fits(name, {"*step*", "*iter*", "*checkpoint*", "*ckpt*", "*epoch*"});
  if (!is_step || is_part || digits.empty() || digits.size() > max_step_digits) return std::nullopt;
  return std::stoll(digits);
}

std::string series_of(const Location& step) {
  std::string name = step.filename();
  std::erase_if(name, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return name;
}

int finality_of(const Location& path) {
  std::string name = bare_name(path);
  std::ranges::replace_if(
      name, [](char letter) { return letter == '-' || letter == '.'; }, '_');
  int finality = 0;
  for (const std::string& word : split(name, '_')) {
    if (word == "final") {
      finality = 2;
    } else if (word == "last" || word == "latest") {
      finality = std::max(finality, 1);
    } else if (!contains(std::array{"model", "checkpoint", "ckpt", "step", "weights", "adapter", "hf"}, word) &&
               !name_fits(word, {"v[0-9]", "v[0-9][0-9]"})) {
      return 0;
    }
  }
  return finality;
}

bool is_tracker(const Location& path) {
  return name_fits(path.filename().native(), {"latest", "latest_checkpointed_iteration.txt", "latest.txt"}) &&
         !is_directory_quietly(path);
}

bool is_trainer_state(const Location& path) {
  const std::string name = path.filename();
  if (name_fits(name, {"random_states*.pkl", "data.pt", "data_[0-9].pt", "data_[0-9][0-9].pt",
                       "data_[0-9][0-9][0-9].pt", "trainer_state.pt"}))
    return true;
  if (!is_directory_quietly(path) && !is_weights_file(name)) return false;
  const std::string stem = bare_name(path);
  const bool is_optimizers = name_fits(
      stem, {"optim", "optim_*", "*_optim", "*_optim_states", "optimizer", "optimizer[-_.]*", "*[-_]optimizer"});
  return is_optimizers || name_fits(stem, {"scheduler", "scheduler_[0-9]*", "lr_scheduler*", "scaler", "rng_state*",
                                           "sampler", "sampler_[0-9]*", "dataloader*", "dl_state_dict*", "extra_state*",
                                           "train_state", "latest_train_state"});
}

bool is_bookkeeping(const Location& path) {
  return is_tracker(path) ||
         name_fits(path.filename().native(), {"events.out.tfevents.*", "*.log", "slurm-*.out", "nohup.out",
                                              "zero_to_fp32.py", "latest_*.txt", "latest_universal"});
}

bool is_working_folder(const Location& path) {
  const std::string name = path.filename();
  const bool is_data = name_fits(name, {"data", "dataset*", "train", "eval", "test", "cache", "tmp", "__pycache__"});
  const bool is_log = name_fits(name, {"wandb", "runs", "log", "*logs", "tensorboard", "mlruns", "lost+found"});
  const bool is_export = name_fits(name, {"original", "onnx", "openvino", "coreml", "gguf", "output*", "checkpoints"});
  // A bare number may as well be a part's.
  return is_data || is_log || is_export || (step_in(path) && !is_digits(name));
}

}  // namespace shardwright::huggingface
