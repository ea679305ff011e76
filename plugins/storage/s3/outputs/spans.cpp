#include "spans.hpp"

#include <algorithm>

namespace shardwright::s3 {

std::int64_t Spans::add(Span span) {
  if (span.size() == 0) return 0;
  const auto first = std::ranges::lower_bound(spans_, span.begin, {}, &Span::end);
  auto last = first;
  std::int64_t old_bytes = 0;
  for (; last != spans_.end() && last->begin <= span.end; ++last) {
    old_bytes += last->size();
    span = {std::min(span.begin, last->begin), std::max(span.end, last->end)};
  }
  spans_.insert(spans_.erase(first, last), span);
  size_bytes_ += span.size() - old_bytes;
  return span.size() - old_bytes;
}

void Spans::remove(Span span) {
  const auto found = std::ranges::lower_bound(spans_, span.end, {}, &Span::end);
  const Span around = *found;
  spans_.erase(found);
  size_bytes_ -= around.size();
  add({around.begin, span.begin});
  add({span.end, around.end});
}

bool Spans::covers(Span span) const {
  const auto found = std::ranges::lower_bound(spans_, span.end, {}, &Span::end);
  return found != spans_.end() && found->begin <= span.begin;
}

std::vector<Span> Spans::gaps(std::int64_t end) const {
  std::vector<Span> missing;
  std::int64_t at = 0;
  for (const Span& span : spans_) {
    if (at < std::min(span.begin, end)) missing.push_back({at, std::min(span.begin, end)});
    at = span.end;
  }
  if (at < end) missing.push_back({at, end});
  return missing;
}

}  // namespace shardwright::s3
