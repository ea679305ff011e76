#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "../arrangements/arrangements.hpp"
#include "adapted.hpp"
#include "description.hpp"
#include "tokenizer.hpp"
#include "vocabulary_rows.hpp"

namespace shardwright::huggingface {
namespace {

/// A table with rows at its end that the adapter will set.
class Lengthened final : public Source {
 public:
  explicit Lengthened(StateDict::Tensor table) : table_(std::move(table)) {}

  void read(const Region& region, std::span<std::byte> out) const override {
    const Region stored = intersect(region, whole(table_.shape));
    const auto size = static_cast<std::size_t>(bytes_of(table_.dtype, count(stored)));
    if (size > 0) table_.source->read(stored, out.first(size));
    std::ranges::fill(out.subspan(size), std::byte{0});
  }

  void expect(const Region& region, ReadPlan& plan) const override {
    if (const Region stored = intersect(region, whole(table_.shape)); count(stored) > 0)
      table_.source->expect(stored, plan);
  }

 private:
  StateDict::Tensor table_;
};

/// Whether two names are one tensor's, but for a prefix that one model has and the other lacks.
bool differ_by_prefix(const std::string& a, const std::string& b) {
  const std::string rest = a.substr(a.find('.') + 1);
  return a == b || b.ends_with("." + a) || rest == b ||
         (a.starts_with("model.") && (b == "model.language_model." + rest || b == "model.text_model." + rest));
}

std::string resized_remedy(std::int64_t rows) {
  return fmt::format(
      "the base as it was after transformers' resize_token_embeddings({}) in that run; "
      "or the adapter as PEFT saves it with save_embedding_layers=True",
      rows);
}

class Resizing {
 public:
  Resizing(const OpenModel& base, const Training& training, StateDict& state)
      : base_(base), state_(state), vocabulary_(base.vocabulary(state)) {
    if (vocabulary_.head.empty()) vocabulary_.head = "lm_head.weight";
    std::multimap<std::string, std::string> names = names_in_memory(base.registry(), state);
    std::erase_if(names, [&](const auto& entry) { return !vocabulary_.tensors.contains(entry.second); });
    for (const auto& [name, dim] : vocabulary_.tensors) {
      names.emplace(name, name);
      // A masked language model's head shares its bias with the decoder inside it.
      if (name.ends_with(".bias")) names.emplace(name.substr(0, name.rfind('.')) + ".decoder.bias", name);
    }
    names.emplace(vocabulary_.head, vocabulary_.head);
    for (const TrainedTensor& trained : training.tensors) {
      for (const auto& [alias, name] : names) {
        if (differ_by_prefix(trained.name, alias)) trained_[name] = &trained;
      }
    }
  }

  void run() {
    if (trained_.empty() || !vocabulary_.tensors.contains(vocabulary_.table)) return;
    const Registry& registry = base_.registry();
    // A stored copy of the table would miss what the adapter does to both.
    if (is_tied(registry, state_.config) && base_.checkpoint().absent.empty())
      settle_tie(state_, registry, vocabulary_, HeadCopy::drop, base_.setting("set"), base_.work());
    std::erase_if(vocabulary_.tensors, [&](const auto& entry) { return state_.find(entry.first) == nullptr; });
    has_tied_head_ =
        is_tied(registry, state_.config) && state_.find(vocabulary_.head) == nullptr && task_head(state_) == nullptr;
    if (!find_rows()) return;
    if (const Data& trimmed = base_.setting("trim_vocab"); !trimmed.is_null()) {
      throw Error(fmt::format("the adapter's {} has {}", witness_, plural(rows_, "row")),
                  {.where = trimmed.origin(), .works = "no --trim-vocab; the folded model can then be trimmed"});
    }
    for (StateDict::Tensor& tensor : state_.tensors) {
      if (const auto found = vocabulary_.tensors.find(tensor.name); found != vocabulary_.tensors.end())
        resize(tensor, found->second);
    }
    count_rows_in_config(state_, registry, vocabulary_, true, base_.setting("set"));
  }

 private:
  /// Returns whether the adapter has another number than the base.
  bool find_rows() {
    std::int64_t least = 0;
    for (const auto& [name, trained] : trained_) {
      const std::string& stored = vocabulary_.tensors.contains(name) ? name : vocabulary_.table;
      const std::size_t dim = vocabulary_.tensors.at(stored);
      const Shape& shape = state_.find(stored)->shape;
      const auto& all = trained->copy ? trained->copy : trained->values;
      const std::int64_t shown = all && all->dims.size() == shape.size() ? all->dims[dim].size : trained->rows;
      if (shown > 0 && shown != shape[dim]) {
        rows_ = shown;
        witness_ = all ? all->name : trained->name;
        return true;
      }
      if (shown > 0) return false;
      for (const std::int64_t row : trained->set_rows) {
        if (row < shape[dim] || row < least || row == std::numeric_limits<std::int64_t>::max()) continue;
        least = row + 1;
        witness_ = trained->name;
      }
    }
    rows_ = least;
    return least > 0;
  }

  const TrainedTensor& trained(const std::string& name) const {
    static const TrainedTensor nothing;
    return trained_.contains(name) ? *trained_.at(name) : nothing;
  }

  bool sets_new_rows(const TrainedTensor& tensor, std::int64_t old_rows) const {
    std::set<std::int64_t> rows(tensor.set_rows.begin(), tensor.set_rows.end());
    std::erase_if(rows, [&](std::int64_t row) { return row < old_rows || row >= rows_; });
    return std::ssize(rows) == rows_ - old_rows;
  }

  void resize(StateDict::Tensor& tensor, std::size_t dim) {
    const std::int64_t old_rows = tensor.shape[dim];
    if (old_rows == rows_) return;
    if (!is_convertible(tensor.dtype))
      throw Error(fmt::format("cannot give {} the adapter's {}", tensor.name, plural(rows_, "row")),
                  {.cause = "it is quantised", .works = "the base as `merge --dequantise` writes it"});
    const TrainedTensor& own = trained(tensor.name);
    const bool is_shared = has_tied_head_ && tensor.name == vocabulary_.table;
    const TrainedTensor& head = is_shared ? trained(vocabulary_.head) : own;
    Shape shape = tensor.shape;
    shape[dim] = rows_;
    std::shared_ptr<const Parameter> values = own.values ? own.values : head.values;
    // Where every module runs a copy, the base's own values do not matter.
    if (!values && head.copy) values = own.copy;
    if (rows_ < old_rows) {
      state_.account.leave_out(fmt::format("{}[{}{}:{}]", tensor.name, dim == 0 ? "" : ":, ", rows_, old_rows),
                               "the adapter was trained with fewer tokens");
    } else {
      state_.account.change(tensor.name,
                            fmt::format("it has {} more, from the adapter", plural(rows_ - old_rows, "row")));
    }
    if (values && values->shape() == shape) {
      tensor = tensor_from(*values, tensor.name, tensor.dtype);
    } else if (rows_ > old_rows) {
      require_no_prediction_layer(tensor.name, old_rows);
      const bool is_head_set = head.copy || head.set_rows.empty() || sets_new_rows(head, old_rows);
      if (dim != 0 || !sets_new_rows(own, old_rows) || !is_head_set)
        refuse(own.copy || sets_new_rows(own, old_rows) ? vocabulary_.head : tensor.name, old_rows);
      if (tensor.source) tensor.source = std::make_shared<Lengthened>(tensor);
    }
    tensor.shape = shape;
  }

  /// The path of the prediction layer whose own table or head this is; else empty.
  std::string prediction_layer_of(const std::string& name) const {
    if (name == vocabulary_.table || name == vocabulary_.head || trained_.contains(name)) return {};
    const std::vector<std::string> patterns = conventions_in(base_.registry())["prediction"]["paths"].as_texts();
    std::string path;
    for (const std::string& word : split(name, '.')) {
      path = join_path(path, word);
      if (is_digits(word) || ends_like_any(patterns, word)) return path;
    }
    return {};
  }

  /// transformers does not load such a layer, so no way of saving gives it more rows.
  void require_no_prediction_layer(const std::string& name, std::int64_t old_rows) const {
    if (prediction_layer_of(name).empty()) return;
    std::set<std::string> flags;
    for (const auto& entry : vocabulary_.tensors) {
      if (const std::string path = prediction_layer_of(entry.first); !path.empty()) flags.insert("--drop " + path);
    }
    throw Error(fmt::format("the adapter's {} has {}, and the base's {} has {}", witness_, plural(rows_, "row"), name,
                            old_rows),
                {.cause = "that belongs to a prediction layer, which the run did not load, so it lacks the new tokens",
                 .works = join({flags.begin(), flags.end()}, " ") + ", to go without it"});
  }

  [[noreturn]] void refuse(const std::string& name, std::int64_t old_rows) const {
    throw Error(fmt::format("the adapter's {} has {}, and the base's {} has {}", witness_, plural(rows_, "row"), name,
                            old_rows),
                {.cause = fmt::format("the vocabulary was resized before training, as it is when tokens are added, and "
                                      "the new rows of {} were not saved",
                                      name),
                 .works = resized_remedy(rows_)});
  }

  const OpenModel& base_;
  StateDict& state_;
  Vocabulary vocabulary_;
  /// By the base's names.
  std::map<std::string, const TrainedTensor*> trained_;
  bool has_tied_head_ = false;
  /// The adapter's, and the tensor that shows them.
  std::int64_t rows_ = 0;
  std::string witness_;
};

}  // namespace

std::multimap<std::string, std::string> names_in_memory(const Registry& registry, const StateDict& state) {
  std::map<std::string, std::string> stored;
  for (const Composite& tensor : arrangement_of(registry, state, Form::as_is)) {
    for (const View& part : tensor.parts) stored[part.name] = tensor.name;
  }
  std::multimap<std::string, std::string> names;
  for (const Form form : {Form::in_memory, Form::saved}) {
    for (const Composite& tensor : arrangement_of(registry, state, form)) {
      const std::string& name = stored[tensor.parts.front().name];
      if (name != tensor.name) names.emplace(tensor.name, name);
    }
  }
  return names;
}

StateDict::Tensor tensor_from(const Parameter& values, const std::string& name, DType dtype) {
  return {name, dtype, values.shape(), cast(values, dtype)->source};
}

void adopt_vocabulary(const OpenModel& base, const Training& training, StateDict& state) {
  Resizing(base, training, state).run();
}

void require_rows_for_tokens(const OpenModel& base, const OpenModel& adapter) {
  const std::int64_t tokens = token_count(adapter.state());
  if (tokens == 0) return;
  const StateDict& state = base.setting("trim_vocab").is_null() ? base.state() : base.opened();
  const StateDict::Tensor* table = state.find(base.vocabulary(state).table);
  if (table == nullptr || table->shape.empty() || tokens <= table->shape.front()) return;
  // Some releases' own tokenizers have ids that the model never had rows for.
  const std::int64_t released = token_count(state);
  if (tokens <= released) return;
  throw Error(fmt::format("the adapter's tokenizer has {}, and {} has {}", plural(tokens, "token"), table->name,
                          plural(table->shape.front(), "row")),
              {.cause = "tokens were added for training, and their rows were not saved",
               .works = resized_remedy(tokens) +
                        (released == 0 ? "; or, if none were added, the base with its tokenizer"
                                       : "; or, if they were never used, the adapter without its tokenizer")});
}

}  // namespace shardwright::huggingface
