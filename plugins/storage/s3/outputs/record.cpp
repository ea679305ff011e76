#include "record.hpp"

#include <fmt/format.h>

#include <array>
#include <shardwright/files.hpp>

namespace shardwright::s3 {
namespace {

constexpr const char* record_name = "record.json";

Data pairs_of(const std::map<std::string, std::string>& entries) {
  Data::List pairs;
  for (const auto& [key, value] : entries) pairs.emplace_back(Data::List{key, value});
  return pairs;
}

std::map<std::string, std::string> entries_in(const Data& pairs) {
  std::map<std::string, std::string> entries;
  for (const Data& pair : pairs.as_list()) {
    if (const std::vector<std::string> texts = pair.as_texts(); texts.size() == 2) entries[texts[0]] = texts[1];
  }
  return entries;
}

std::set<std::string> texts_in(const Data& list) {
  const std::vector<std::string> texts = list.as_texts();
  return {texts.begin(), texts.end()};
}

std::string json_of(const Record& record) {
  Data::List weights;
  for (const Record::Weights& file : record.weights) {
    weights.push_back(Data{{"name", file.name},
                           {"size", file.size_bytes},
                           {"part", file.part_bytes},
                           {"upload", file.upload_id},
                           {"complete", file.is_complete},
                           {"staged", file.is_staged}});
  }
  return Data{{"job", record.job},
              {"share", record.share},
              {"prefix", record.prefix},
              {"run", record.run},
              {"draft", record.draft},
              {"resumed", record.is_resumed},
              {"weights", std::move(weights)},
              {"headers", record.headers},
              {"keys", Data::List(record.keys.begin(), record.keys.end())},
              {"uploads", pairs_of(record.uploads)},
              {"publishers", Data::List(record.publishers.begin(), record.publishers.end())},
              {"replaced", pairs_of(record.replaced)}}
      .json();
}

std::optional<Record> record_in(const Reply& reply) try {
  if (!reply.code.empty()) return std::nullopt;
  const Data data = parse_json(reply.body, record_name);
  Record record{.job = data.text("job"),
                .share = data.text("share"),
                .prefix = data.text("prefix"),
                .run = data.at("run").as_text(),
                .draft = data.at("draft").as_text(),
                .is_resumed = data.flag("resumed"),
                .headers = data.text("headers"),
                .keys = texts_in(data["keys"]),
                .uploads = entries_in(data["uploads"]),
                .publishers = texts_in(data["publishers"]),
                .replaced = entries_in(data["replaced"])};
  for (const Data& file : data["weights"].as_list()) {
    record.weights.push_back({file.text("name"), file.at("size").as_count(0), file.at("part").as_count(),
                              file.text("upload"), file.flag("complete"), file.flag("staged")});
  }
  return record;
} catch (const Error&) {
  // Damaged leftovers cost only time.
  return std::nullopt;
}

/// Keys that may list only some prefixes get a refusal for an object that is not there.
Reply fetch_record(const Bucket& bucket, const std::string& root) {
  return bucket.client().send({.place = bucket.place(root + record_name), .answers = {"NoSuchKey", "AccessDenied"}});
}

std::string root_beside(const std::string& target) {
  constexpr std::size_t longest_name = 200;
  const std::size_t start = target.rfind('/') + 1;
  const std::string name = target.substr(start);
  return fmt::format("{}.{}.partial/", target.substr(0, start), name.size() > longest_name ? md5_of(name) : name);
}

}  // namespace

std::optional<Record> Record::read(const Bucket& bucket, const std::string& root) {
  return record_in(fetch_record(bucket, root));
}

Lease::Lease(Bucket bucket, const std::string& target, const std::string& share)
    : bucket_(std::move(bucket)),
      target_(target),
      root_(fmt::format("{}{}.partial/", bucket_.place(target).prefix(), share.empty() ? "" : '.' + share)),
      inner_root_(root_) {
  const bool has_choice = share.empty() && !target.empty();
  const std::string beside = has_choice ? root_beside(target) : "";
  std::array<Reply, 2> replies;
  bool is_closed = false;
  bucket_.for_each(has_choice ? 3 : 1, [&](std::size_t item) {
    if (item < replies.size()) {
      replies[item] = fetch_record(bucket_, item == 0 ? inner_root_ : beside);
    } else {
      const std::string name = bucket_.place("").bucket;
      is_closed = bucket_.client().list({.bucket = name, .prefix = beside + record_name, .may_be_denied = true}).denied;
    }
  });
  const bool is_beside = has_choice && !is_closed && !replies[0].code.empty();
  if (is_beside) root_ = beside;
  const Reply& found = replies[is_beside ? 1 : 0];
  earlier_ = record_in(found);
  if (found.code.empty()) etag_ = found.header("etag");
  // A folder may have been copied here with another output's record in it.
  if (earlier_ && earlier_->prefix != bucket_.place(target).prefix()) earlier_.reset();
}

std::string Lease::key() const { return root_ + record_name; }

/// Returns false if it is forbidden, and there is another place to try.
bool Lease::write(const Record& record) {
  const std::string text = json_of(record);
  const bool may_be_denied = root_ != inner_root_ && etag_.empty();
  Reply reply = bucket_.put_over(key(), text, etag_, may_be_denied);
  if (reply.code == "AccessDenied") return false;
  // An attempt whose reply was lost makes the next one fail.
  if (!reply.code.empty()) {
    reply = fetch_record(bucket_, root_);
    if (reply.body != text) throw taken_over();
  }
  etag_ = reply.header("etag");
  return true;
}

void Lease::take(const Record& record) {
  run_ = record.run;
  while (!write(record)) root_ = inner_root_;
}

std::optional<Record> Lease::current() {
  const Reply reply = fetch_record(bucket_, root_);
  std::optional<Record> record = record_in(reply);
  if (is_held_by(record)) etag_ = reply.header("etag");
  return record;
}

void Lease::require_held() {
  if (!is_held_by(current())) throw taken_over();
}

void Lease::save(const Record& record) {
  // Not every server has conditional writes.
  require_held();
  write(record);
}

void Lease::give_up() {
  if (!bucket_.remove_unchanged({.key = key(), .etag = etag_})) throw taken_over();
}

Error Lease::taken_over() const {
  return Error("another job is writing " + bucket_.place(target_).string(),
               {.cause = fmt::format("{} is no longer this job's, or may not be read", bucket_.place(key()).string()),
                .works = "wait for it, or choose another output"});
}

}  // namespace shardwright::s3
