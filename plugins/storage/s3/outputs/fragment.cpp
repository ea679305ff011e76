#include "fragment.hpp"

#include <fmt/format.h>

#include <cstring>
#include <shardwright/text.hpp>

namespace shardwright::s3 {
namespace {

std::int64_t index_bytes(std::int64_t extents) {
  return static_cast<std::int64_t>(sizeof extents + extents * sizeof(Span));
}

template <class T>
void append_bytes_of(std::string& packed, const T& value) {
  packed.append(reinterpret_cast<const char*>(&value), sizeof value);
}

std::vector<Span> spans_in(std::string_view packed, std::int64_t extents) {
  std::vector<Span> spans(extents);
  if (extents > 0) std::memcpy(spans.data(), packed.data() + index_bytes(0), spans.size() * sizeof(Span));
  return spans;
}

Error lost_fragment(const Bucket& bucket, const Object& object) {
  return Error("cannot read " + bucket.place(object.key).string(),
               {.cause = "this piece of the output was removed or changed after it was written",
                .works = "the same command again, once no other job is writing there"});
}

}  // namespace

std::string pack(const std::vector<Extent>& extents) {
  std::int64_t size_bytes = index_bytes(std::ssize(extents));
  for (const Extent& extent : extents) size_bytes += std::ssize(extent.bytes);
  std::string packed;
  packed.reserve(size_bytes);
  append_bytes_of(packed, std::int64_t{std::ssize(extents)});
  for (const auto& [offset, bytes] : extents) append_bytes_of(packed, Span{offset, offset + std::ssize(bytes)});
  for (const Extent& extent : extents) packed += extent.bytes;
  return packed;
}

std::vector<Extent> unpack(std::string_view packed) {
  std::int64_t count = 0;
  std::memcpy(&count, packed.data(), sizeof count);
  std::vector<Extent> extents;
  std::int64_t at = index_bytes(count);
  for (const Span& span : spans_in(packed, count)) {
    extents.push_back({span.begin, packed.substr(at, span.size())});
    at += span.size();
  }
  return extents;
}

Fragment Fragment::put(const Bucket& bucket, const std::string& folder, std::size_t file, std::int64_t part,
                       const std::vector<Extent>& extents) {
  const std::string packed = pack(extents);
  Fragment fragment{file, part, std::ssize(extents), md5_of(packed)};
  fragment.object = {fmt::format("{}{}-{}-{}-{}", folder, file, part, extents.size(), fragment.md5),
                     std::ssize(packed)};
  bucket.put(fragment.object.key, packed, fragment.md5);
  return fragment;
}

std::optional<Fragment> Fragment::from(const Object& object) {
  const std::vector<std::string> words = split(object.key.substr(object.key.rfind('/') + 1), '-');
  const auto is_number = [](const std::string& word) { return is_digits(word) && word.size() < 10; };
  if (words.size() != 4 || !std::all_of(words.begin(), words.end() - 1, is_number)) return std::nullopt;
  return Fragment{std::stoul(words[0]), std::stoll(words[1]), std::stoll(words[2]), words[3], object};
}

std::vector<Span> Fragment::read_spans(const Bucket& bucket, std::int64_t part_bytes) const {
  const auto index =
      index_bytes(extents) <= object.size_bytes ? bucket.read(object, 0, index_bytes(extents)) : std::nullopt;
  if (!index) throw lost_fragment(bucket, object);
  std::vector<Span> spans = spans_in(*index, extents);
  for (const Span& span : spans) {
    if (span.begin < 0 || span.end < span.begin || span.end > part_bytes) throw lost_fragment(bucket, object);
  }
  return spans;
}

std::string Fragment::read(const Bucket& bucket) const {
  std::optional<std::string> packed = bucket.read(object, 0, object.size_bytes);
  if (!packed || md5_of(*packed) != md5) throw lost_fragment(bucket, object);
  return std::move(*packed);
}

}  // namespace shardwright::s3
