#include "job/samples.hpp"

#include <fmt/format.h>

#include <random>

#include "base/file.hpp"
#include "base/text.hpp"
#include "checkpoint/safetensors.hpp"
#include "transfer/convert.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::int64_t max_sample_tokens = std::int64_t{1} << 32;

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

const Data& limits_of(const PlannedModel& model, const std::string& input) {
  return model.root->attributes["limits"][input];
}

void require_length(const Data& limits, const std::string& name, std::int64_t length, std::int64_t more,
                    const std::string& where) {
  if (!limits.has("max_length") || length + more <= limits["max_length"].as_int()) return;
  throw Error(fmt::format("{} is a sequence of {} tokens{}, which runs past the position table", name, length,
                          more > 0 ? fmt::format(" with {} more to be fed back", more) : ""),
              {.where = where, .cause = fmt::format("the model has {} positions", limits["max_length"].as_int())});
}

void require_ids(const HostTensor& ids, const std::string& name, const Data& limits, const fs::path& path) {
  if (ids.shape.size() != 2 || count(ids.shape) == 0) {
    throw Error(fmt::format("{} has the shape {}", name, bracketed(ids.shape)),
                {.where = path.string(), .works = "the shape [batch, sequence], neither of them 0"});
  }
  if (!limits.has("vocab")) return;
  if (ids.dtype != DType::i64)
    throw Error(fmt::format("{} holds floats", name),
                {.where = path.string(), .works = "an integer dtype, such as I64"});
  const std::int64_t vocab = limits["vocab"].as_count();
  const auto all = ids.as<std::int64_t>();
  const auto bad = std::ranges::find_if(all, [&](std::int64_t id) { return id < 0 || id >= vocab; });
  if (bad == all.end()) return;
  throw Error(fmt::format("{}[{}, {}] is {}, which is outside the vocabulary", name, (bad - all.begin()) / ids.shape[1],
                          (bad - all.begin()) % ids.shape[1], *bad),
              {.where = path.string(), .cause = fmt::format("the model has {} ids, from 0 to {}", vocab, vocab - 1)});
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

Inputs read_inputs(const PlannedModel& model, const fs::path& path, std::int64_t more) {
  const std::vector<std::string> names = input_names(model);
  const auto entries = safetensors::read_header(path).entries;
  std::vector<std::string> given = names;
  std::erase_if(given, [&](const std::string& name) {
    return name != names.front() && limits_of(model, name).has("default") &&
           std::ranges::count(entries, name, &safetensors::Entry::name) == 0;
  });
  Inputs inputs = read_tensors(path, given);
  for (const std::string& name : names) {
    if (const auto [input, is_new] = inputs.try_emplace(name, HostTensor{inputs.at(names.front()).shape, DType::i64});
        is_new)
      std::ranges::fill(input->second.as<std::int64_t>(), limits_of(model, name)["default"].as_int());
  }
  refuse_padding(path);
  for (const auto& [name, ids] : inputs) {
    require_ids(ids, name, limits_of(model, name), path);
    require_length(limits_of(model, name), name, ids.shape[1], more, path.string());
  }
  return inputs;
}

std::vector<ProgramInput> sample_shapes(const PlannedModel& model, const Data& settings, std::int64_t batch,
                                        std::int64_t length) {
  std::vector<ProgramInput> shapes;
  for (const std::string& name : input_names(model)) {
    const Data& limits = limits_of(model, name);
    shapes.push_back({name,
                      {settings.integer("batch", batch),
                       settings.integer("seq", std::min(length, limits.integer("max_length", length)))}});
    require_length(limits, name, shapes.back().shape[1], 0, settings["seq"].origin());
    if (count(shapes.back().shape) > max_sample_tokens)
      throw Error(fmt::format("batch × seq is more than {} tokens", with_commas(max_sample_tokens)));
  }
  return shapes;
}

Inputs random_inputs(const PlannedModel& model, const std::vector<ProgramInput>& shapes) {
  std::mt19937_64 random(0);
  Inputs inputs;
  for (const ProgramInput& input : shapes) {
    const Data& limits = limits_of(model, input.name);
    if (!limits.has("vocab"))
      throw Error(fmt::format("the family does not say what {} may hold", input.name),
                  {.works = "--input FILE, or `vocab` under [inputs] in the family"});
    const auto vocab = static_cast<std::uint64_t>(limits["vocab"].as_count());
    const auto ids = inputs.emplace(input.name, HostTensor{input.shape, DType::i64}).first->second.as<std::int64_t>();
    // One id from each stretch of the vocabulary, so that every rank's part of the table is used.
    for (std::size_t i = 0; i < ids.size(); ++i) {
      ids[i] = static_cast<std::int64_t>((i * vocab + random() % vocab) / ids.size());
      std::swap(ids[i], ids[random() % (i + 1)]);
    }
  }
  return inputs;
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
