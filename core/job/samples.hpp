// The tensors that a model is run on, and that it gives: reading, checking, making up and saving them.
#pragma once

#include <filesystem>
#include <shardwright/program.hpp>
#include <shardwright/storage.hpp>

#include "execute/decoding.hpp"
#include "execute/executor.hpp"
#include "job/input.hpp"

namespace shardwright {

/// The named tensors of a safetensors file: integers as i64, and floats as f32.
Inputs read_tensors(const std::filesystem::path& path, const std::vector<std::string>& names);

/// The model's inputs from a file, checked against their shapes, its vocabulary and, with `more` tokens to come, its
/// length. The optional ones are among them if the file has them.
Inputs read_inputs(const Model& model, const std::filesystem::path& path, std::int64_t more = 0);

/// The same for one sequence of ids, which came from `where`.
Inputs token_inputs(const Model& model, const Shape& ids, const std::string& where, std::int64_t more);

/// For the setting `generate`, which feeds tokens back. Throws unless the inputs are ids of shape [batch, sequence].
void require_token_inputs(const Model& model, const Data& settings);

/// The shapes of made-up inputs: the job's `batch` and `seq`, else these, within what the model can take.
std::vector<ProgramInput> sample_shapes(const Model& model, const Data& settings, std::int64_t batch,
                                        std::int64_t length);
/// Ids from all over the vocabulary, and floats from -1 to 1, the same every time.
Inputs random_inputs(const Model& model, const std::vector<ProgramInput>& shapes);

/// The same, for shapes as sample_shapes() gives them. Items that stand in for tokens, such as images, are among them
/// if there is room: unless the job gives `seq`, the sequences grow by their tokens.
Inputs made_up_inputs(const Model& model, const Data& settings, std::int64_t batch, std::int64_t length);

/// Moves the optional inputs out of `inputs`.
PromptExtras take_extras(const Model& model, Inputs& inputs);

std::vector<ProgramInput> shapes_of(const Inputs& inputs);

/// As safetensors, into an empty file.
void save_tensors(const Inputs& tensors, WritableFile& file);

}  // namespace shardwright
