#include "job/samples.hpp"

#include <fmt/format.h>

#include <optional>
#include <random>
#include <ranges>
#include <shardwright/checked.hpp>
#include <shardwright/config.hpp>
#include <shardwright/text.hpp>
#include <shardwright/values.hpp>
#include <utility>

#include "base/file.hpp"
#include "checkpoint/safetensors.hpp"
#include "job/stand_ins.hpp"
#include "model/steps.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::int64_t max_sample_elements = std::int64_t{1} << 32;

bool is_integer(DType dtype) {
  return dtype == DType::boolean || name_of(dtype).starts_with('I') || name_of(dtype).starts_with('U');
}

HostTensor read_tensor(const fs::path& path, const safetensors::Entry& entry) {
  HostTensor stored{entry.shape, entry.dtype};
  File(path, File::Mode::read).read(entry.offset_bytes, stored.bytes);
  if (entry.dtype == DType::i64 || entry.dtype == DType::f32) return stored;
  HostTensor tensor{entry.shape, is_integer(entry.dtype) ? DType::i64 : DType::f32};
  for (std::int64_t i = 0; i < count(entry.shape); ++i) {
    const std::optional<double> number = number_at(entry.dtype, stored.bytes.data(), i);
    if (!number)
      throw Error(fmt::format("{} is of dtype {}, which cannot be computed with", entry.name, name_of(entry.dtype)),
                  {.where = path.string()});
    if (is_integer(entry.dtype)) {
      tensor.as<std::int64_t>()[i] = static_cast<std::int64_t>(std::min(*number, 9e18));
    } else {
      tensor.as<float>()[i] = static_cast<float>(*number);
    }
  }
  return tensor;
}

/// The size of the dim that stands for `which`, if the input has one.
std::optional<std::int64_t> size_of(std::int64_t which, const ModelInput& input, const Shape& shape) {
  const auto dim = std::ranges::find(input.shape, which);
  return dim == input.shape.end() ? std::nullopt : std::optional(shape[dim - input.shape.begin()]);
}

void require_length(const ModelInput& input, const Shape& shape, std::int64_t more, const std::string& where) {
  const auto length = size_of(ModelInput::sequence, input, shape);
  if (!length || !input.max_length || *length + more <= *input.max_length) return;
  throw Error(fmt::format("{} is a sequence of {} tokens{}, which runs past the position table", input.name, *length,
                          more > 0 ? fmt::format(" with {} more to be fed back", more) : ""),
              {.where = where, .cause = fmt::format("the model has {} positions", *input.max_length)});
}

void require_input_shape(const InputRule& rule, const Shape& shape, const fs::path& path) {
  ModelInput input = rule.input;
  for (const std::size_t d : rule.free_dims) input.shape[d] = d < shape.size() ? shape[d] : 1;
  if (shape.size() == input.shape.size() && count(shape) > 0 &&
      shape == input.shape_for(size_of(ModelInput::batch, input, shape).value_or(0),
                               size_of(ModelInput::sequence, input, shape).value_or(0)))
    return;
  std::vector<std::string> sizes;
  for (const std::int64_t size : input.shape)
    sizes.push_back(size == ModelInput::batch      ? "batch"
                    : size == ModelInput::sequence ? "sequence"
                                                   : std::to_string(size));
  for (const std::size_t d : rule.free_dims) sizes[d] = "any";
  throw Error(fmt::format("{} has the shape {}", input.name, bracketed(shape)),
              {.where = path.string(), .works = fmt::format("the shape [{}], with no size of 0", join(sizes))});
}

/// `placeholders` are ids that need no row of a table.
void require_values(const InputRule& rule, const HostTensor& tensor, const Shape& placeholders, const fs::path& path) {
  const ModelInput& input = rule.input;
  if (input.dtype == DType::f32 && tensor.dtype != DType::f32)
    throw Error(fmt::format("{} holds integers", input.name),
                {.where = path.string(), .works = "a float dtype, such as F32"});
  if ((input.vocab || rule.is_optional) && input.dtype == DType::i64 && tensor.dtype != DType::i64)
    throw Error(fmt::format("{} holds floats", input.name),
                {.where = path.string(), .works = "an integer dtype, such as I64"});
  if (!input.vocab) return;
  const std::int64_t vocab = *input.vocab;
  const auto all = tensor.as<std::int64_t>();
  const auto bad = std::ranges::find_if(
      all, [&](std::int64_t id) { return id < 0 || (id >= vocab && !contains(placeholders, id)); });
  if (bad == all.end()) return;
  Shape index = tensor.shape;
  std::int64_t rest = bad - all.begin();
  for (std::int64_t& at : index | std::views::reverse) rest /= std::exchange(at, rest % at);
  throw Error(fmt::format("{}{} is {}, which is outside the vocabulary", input.name, bracketed(index), *bad),
              {.where = path.string(), .cause = fmt::format("the model has {} ids, from 0 to {}", vocab, vocab - 1)});
}

/// An input that was left out has the batch and the sequence of the first given ones that have them.
HostTensor filled_input(const ModelInput& input, const Model& model, const Inputs& given) {
  const auto shared = [&](std::int64_t which) -> std::int64_t {
    for (const ModelInput& other : model.inputs) {
      const auto tensor = given.find(other.name);
      if (const auto size = tensor == given.end() ? std::nullopt : size_of(which, other, tensor->second.shape))
        return *size;
    }
    return 1;
  };
  HostTensor tensor{input.shape_for(shared(ModelInput::batch), shared(ModelInput::sequence)), input.dtype};
  if (input.dtype == DType::f32) {
    std::ranges::fill(tensor.as<float>(), static_cast<float>(*input.fill));
  } else {
    std::ranges::fill(tensor.as<std::int64_t>(), static_cast<std::int64_t>(*input.fill));
  }
  return tensor;
}

/// A tokenizer's output may carry a mask. Ignoring one that hides tokens would give wrong logits in silence.
void refuse_padding(const fs::path& path) {
  for (const safetensors::Entry& entry : safetensors::read_header(path).entries) {
    if (entry.name != "attention_mask") continue;
    const HostTensor mask = read_tensor(path, entry);
    if (mask.dtype == DType::i64 ? contains(mask.as<std::int64_t>(), 0) : contains(mask.as<float>(), 0.0F)) {
      throw Error("attention_mask hides some tokens, and padding is not implemented",
                  {.where = path.string(), .works = "sequences of one length, or one at a time"});
    }
  }
}

/// Pixels that nothing reads would leave the logits those of the text alone.
void refuse_untaken(const FamilyFacts& facts, const std::string& name, const fs::path& path) {
  if (facts.input(name) != nullptr || !ends_like_any(facts.telling_inputs, name)) return;
  std::vector<std::string> taken;
  for (const InputRule& rule : facts.inputs) taken.push_back(rule.input.name);
  throw Error(
      fmt::format("the model cannot be run on {}", name),
      {.where = path.string(),
       .cause = facts.why_undescribed.empty() ? "no family describes what would read it" : facts.why_undescribed,
       .works = "a file with no other inputs than " + join(taken)});
}

/// A tensor that the model does not take may only say what the run goes by anyway.
void require_as_assumed(const AssumedInput& assumed, const HostTensor& given, const Inputs& inputs,
                        const fs::path& path) {
  const auto refusal = [&](const std::string& cause) {
    return Error(fmt::format("the model cannot be run on these {}", assumed.name),
                 {.where = path.string(), .cause = cause, .works = "a file without " + assumed.name});
  };
  for (const std::string& other : assumed.unless_given) {
    if (inputs.contains(other)) throw refusal("the run works out its own from " + other);
  }
  const HostTensor& ids = inputs.at(assumed.of);
  if (ids.dtype != DType::i64 || ids.shape.empty() || given.shape.empty() || given.shape.back() != ids.shape.back())
    throw refusal(
        fmt::format("its shape is {}, and that of {} is {}", bracketed(given.shape), assumed.of, bracketed(ids.shape)));
  // Either may have more rows than the other, whose rows then repeat.
  const std::int64_t size = count(given.shape);
  std::int64_t next = 0;
  for (std::int64_t i = 0; size > 0 && i < std::max(size, count(ids.shape)); ++i) {
    const std::int64_t token = i % ids.shape.back();
    if (token == 0) next = assumed.first;
    const bool is_padding = ids.as<std::int64_t>()[i % count(ids.shape)] == assumed.padding;
    const std::int64_t used = is_padding ? assumed.first - assumed.step : next;
    if (!is_padding) next = checked_add(next, assumed.step);
    const double value = number_at(given.dtype, given.bytes.data(), i % size).value_or(0);
    if (value != static_cast<double>(used))
      throw refusal(fmt::format("it has {} for token {}, where the run goes by {}", value, token, used));
  }
}

/// Not by a distribution, whose results differ between libraries.
void fill_randomly(std::span<float> values, std::mt19937_64& random) {
  for (float& value : values) value = static_cast<float>(random() >> 40) * 0x1p-23F - 1;
}

}  // namespace

Inputs read_tensors(const fs::path& path, const std::vector<std::string>& names) {
  Inputs tensors;
  std::vector<std::string> stored;
  for (const safetensors::Entry& entry : safetensors::read_header(path).entries) {
    stored.push_back(entry.name);
    if (contains(names, entry.name)) tensors.emplace(entry.name, read_tensor(path, entry));
  }
  for (const std::string& name : names) {
    if (!tensors.contains(name))
      throw Error(fmt::format("{} has no tensor `{}`", path.string(), name),
                  {.cause = "it has " + (stored.empty() ? "none" : some_of(stored, 6))});
  }
  return tensors;
}

Inputs read_inputs(const Model& model, const fs::path& path, std::int64_t more) {
  require_steps(model);
  const auto entries = safetensors::read_header(path).entries;
  const FamilyFacts& facts = facts_of(*model.root);
  std::vector<std::string> given;
  for (const InputRule& rule : facts.inputs) {
    const bool is_needed = given.empty() || !(rule.input.fill || rule.is_optional);
    if (is_needed || std::ranges::count(entries, rule.input.name, &safetensors::Entry::name) > 0)
      given.push_back(rule.input.name);
  }
  Inputs inputs = read_tensors(path, given);
  refuse_padding(path);
  for (const safetensors::Entry& entry : entries) refuse_untaken(facts, entry.name, path);
  for (const auto& [name, tensor] : inputs) require_input_shape(*facts.input(name), tensor.shape, path);
  for (const InputRule& rule : facts.inputs) {
    const ModelInput& input = rule.input;
    if (!inputs.contains(input.name) && rule.is_optional) continue;
    if (!inputs.contains(input.name)) inputs.emplace(input.name, filled_input(input, model, inputs));
    require_values(rule, inputs.at(input.name), rule.is_optional ? Shape{} : placeholders_in(facts, inputs), path);
    require_length(input, inputs.at(input.name).shape, more, path.string());
  }
  require_fit(facts, inputs, path.string());
  for (const AssumedInput& assumed : facts.assumed_inputs) {
    const auto entry = std::ranges::find(entries, assumed.name, &safetensors::Entry::name);
    if (entry != entries.end() && facts.input(assumed.name) == nullptr && inputs.contains(assumed.of))
      require_as_assumed(assumed, read_tensor(path, *entry), inputs, path);
  }
  return inputs;
}

Inputs token_inputs(const Model& model, const Shape& ids, const std::string& where, std::int64_t more) {
  require_steps(model);
  const FamilyFacts& facts = facts_of(*model.root);
  Inputs inputs;
  for (const InputRule& rule : facts.inputs) {
    const ModelInput& input = rule.input;
    if (rule.is_optional) continue;
    if (inputs.empty() && input.dtype == DType::i64 && input.shape == ModelInput().shape) {
      HostTensor& tensor = inputs.emplace(input.name, HostTensor{{1, std::ssize(ids)}, DType::i64}).first->second;
      std::ranges::copy(ids, tensor.as<std::int64_t>().begin());
    } else if (!inputs.empty() && input.fill) {
      inputs.emplace(input.name, filled_input(input, model, inputs));
    } else {
      throw Error("this model cannot be run on text alone",
                  {.where = where, .cause = "it needs " + input.name, .works = "--input FILE"});
    }
    require_values(rule, inputs.at(input.name), {}, where);
    require_length(input, inputs.at(input.name).shape, more, where);
  }
  return inputs;
}

void require_token_inputs(const Model& model, const Data& settings) {
  for (const ModelInput& input : model.inputs) {
    if (input.dtype == DType::i64 && input.shape == ModelInput().shape) continue;
    throw Error("this model cannot generate",
                {.where = settings["generate"].origin(),
                 .cause = fmt::format("its input {} is not ids of the shape [batch, sequence]", input.name)});
  }
}

std::vector<ProgramInput> sample_shapes(const Model& model, const Data& settings, std::int64_t batch,
                                        std::int64_t length) {
  require_steps(model);
  for (const ModelInput& input : model.inputs) length = std::min(length, input.max_length.value_or(length));
  std::vector<ProgramInput> shapes;
  for (const ModelInput& input : model.inputs) {
    const Shape shape = input.shape_for(settings.integer("batch", batch), settings.integer("seq", length));
    require_length(input, shape, 0, settings["seq"].origin());
    if (count(shape) > max_sample_elements) {
      throw Error(input.dtype == DType::f32
                      ? fmt::format("{} would have more than {} elements", input.name, with_commas(max_sample_elements))
                      : fmt::format("batch × seq is more than {} tokens", with_commas(max_sample_elements)));
    }
    shapes.push_back({input.name, shape, input.dtype});
  }
  return shapes;
}

Inputs random_inputs(const Model& model, const std::vector<ProgramInput>& shapes) {
  std::mt19937_64 random(0);
  Inputs inputs;
  for (const auto& [name, shape, dtype] : shapes) {
    HostTensor& tensor = inputs.emplace(name, HostTensor{shape, dtype}).first->second;
    if (dtype == DType::f32) {
      fill_randomly(tensor.as<float>(), random);
      continue;
    }
    const auto vocab =
        static_cast<std::uint64_t>(std::ranges::find(model.inputs, name, &ModelInput::name)->vocab.value_or(0));
    if (vocab == 0)
      throw Error(fmt::format("the family does not say what {} may hold", name),
                  {.works = "--input FILE, or `vocab` under [inputs] in the family; or there `float = true`"});
    const auto ids = tensor.as<std::int64_t>();
    // One id from each stretch of the vocabulary, so that every rank's part of the table is used.
    for (std::size_t i = 0; i < ids.size(); ++i) {
      ids[i] = static_cast<std::int64_t>((i * vocab + random() % vocab) / ids.size());
      std::swap(ids[i], ids[random() % (i + 1)]);
    }
  }
  return inputs;
}

Inputs made_up_inputs(const Model& model, const Data& settings, std::int64_t batch, std::int64_t length) {
  const FamilyFacts& facts = facts_of(*model.root);
  const std::int64_t room = room_for_stand_ins(facts);
  const std::vector<ProgramInput> shapes = sample_shapes(model, settings, batch, checked_add(length, room));
  Inputs inputs = random_inputs(model, shapes);
  if (room == 0 || shapes.front().shape[1] <= room) return inputs;
  add_stand_ins(facts, inputs);
  std::mt19937_64 random(1);
  for (const InputRule& rule : facts.inputs) {
    if (rule.placeholder) fill_randomly(inputs.at(rule.input.name).as<float>(), random);
  }
  return inputs;
}

PromptExtras take_extras(const Model& model, Inputs& inputs) {
  PromptExtras extras;
  for (const InputRule& rule : facts_of(*model.root).inputs) {
    if (!rule.is_optional || !inputs.contains(rule.input.name)) continue;
    if (rule.lasts) extras.lasting.emplace(rule.input.name, inputs.at(rule.input.name));
    extras.all.insert(inputs.extract(rule.input.name));
  }
  return extras;
}

std::vector<ProgramInput> shapes_of(const Inputs& inputs) {
  std::vector<ProgramInput> shapes;
  for (const auto& [name, tensor] : inputs) shapes.push_back({name, tensor.shape, tensor.dtype});
  return shapes;
}

void save_tensors(const Inputs& tensors, WritableFile& file) {
  const std::vector metadata(1, Data{{"format", "pt"}});
  Checkpoint contents;
  contents.files = {{"result"}};
  for (const auto& [name, tensor] : tensors)
    contents.tensors.push_back({name, tensor.dtype, tensor.shape, {{whole(tensor.shape)}}});
  arrange_safetensors(contents, metadata);

  describe_safetensors(contents, metadata,
                       [&](const std::string& /*name*/, std::int64_t offset, std::string_view bytes) {
                         file.write(offset, bytes_in(bytes));
                       });
  for (const StoredTensor& tensor : contents.tensors)
    file.write(tensor.pieces[0].offset_bytes, tensors.at(tensor.name).bytes);
}

}  // namespace shardwright
