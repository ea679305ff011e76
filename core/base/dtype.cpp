#include <fmt/format.h>

#include <array>
#include <shardwright/checked.hpp>
#include <shardwright/dtype.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

struct Row {
  std::string_view name;
  int bits;
  std::array<std::string_view, 3> spellings{};
};

// In the order of the enum.
constexpr auto rows = std::to_array<Row>({
    {"F64", 64, {"float64", "fp64", "double"}},
    {"I64", 64},
    {"U64", 64},
    {"C64", 64},
    {"F32", 32, {"float32", "fp32", "float"}},
    {"I32", 32},
    {"U32", 32},
    {"F16", 16, {"float16", "fp16", "half"}},
    {"BF16", 16, {"bfloat16"}},
    {"I16", 16},
    {"U16", 16},
    {"BOOL", 8},
    {"I8", 8},
    {"U8", 8},
    {"F8_E4M3", 8},
    {"F8_E5M2", 8},
    {"F8_E8M0", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
});
static_assert(rows.size() == static_cast<std::size_t>(DType::f4) + 1);

}  // namespace

int bits_of(DType dtype) { return rows[static_cast<std::size_t>(dtype)].bits; }
std::string_view name_of(DType dtype) { return rows[static_cast<std::size_t>(dtype)].name; }

std::optional<DType> parse_dtype(std::string_view name) {
  if (name.empty()) return std::nullopt;
  const std::string wanted = lower(name);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (lower(rows[i].name) == wanted || contains(rows[i].spellings, wanted)) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::int64_t bytes_of(DType dtype, std::int64_t elements) {
  const std::int64_t bits = checked_multiply(elements, bits_of(dtype));
  if (bits % 8 != 0) throw Error(fmt::format("{} elements of {} do not fill whole bytes", elements, name_of(dtype)));
  return bits / 8;
}

}  // namespace shardwright
