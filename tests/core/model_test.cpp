#include <shardwright/mutator.hpp>

#include "model/expression.hpp"
#include "model/tree.hpp"
#include "support.hpp"

namespace shardwright::testing {
namespace {

using std::make_shared;
using std::shared_ptr;

template <class T>
shared_ptr<T> branch(std::initializer_list<Branch::Child> children) {
  auto node = make_shared<T>();
  for (const auto& [name, child] : children) node->set(name, child);
  return node;
}

NodePtr parameter() { return make_shared<Parameter>(); }

struct Recorder final : Mutator {
  std::vector<std::string> seen;

  NodePtr note(const char* hook, const std::string& path, const NodePtr& node) {
    seen.push_back(hook + (" " + path));
    const auto as_branch = std::dynamic_pointer_cast<Branch>(node);
    return as_branch ? visit_children(path, as_branch) : node;
  }
  NodePtr visit_module(const std::string& p, const shared_ptr<Module>& n) override { return note("module", p, n); }
  NodePtr visit_parameter(const std::string& p, const shared_ptr<Parameter>& n) override {
    return note("parameter", p, n);
  }
  NodePtr visit_effect(const std::string& p, const shared_ptr<Effect>& n) override { return note("effect", p, n); }
  NodePtr visit_module_list(const std::string& p, const shared_ptr<ModuleList>& n) override {
    return note("modules[]", p, n);
  }
  NodePtr visit_module_dict(const std::string& p, const shared_ptr<ModuleDict>& n) override {
    return note("modules{}", p, n);
  }
  NodePtr visit_parameter_list(const std::string& p, const shared_ptr<ParameterList>& n) override {
    return note("parameters[]", p, n);
  }
  NodePtr visit_parameter_dict(const std::string& p, const shared_ptr<ParameterDict>& n) override {
    return note("parameters{}", p, n);
  }
};

struct Halver final : Mutator {
  int calls = 0;

  NodePtr visit_parameter(const std::string& /*path*/, const shared_ptr<Parameter>& node) override {
    ++calls;
    auto half = make_shared<Parameter>(*node);
    half->dtype = DType::f16;
    return half;
  }
};

Data computed(const char* text) {
  const Data config{{"hidden", 64}, {"kinds", std::vector{"full", "window"}}};
  return evaluate(parse_expression(text),
                  [&](const std::string& name, bool optional) { return optional ? config[name] : config.at(name); });
}

}  // namespace

TEST_CASE("a mutator meets all seven kinds of node, in insertion order, under the given root name") {
  const auto root = branch<Module>({
      {"z", parameter()},
      {"blocks",
       branch<ModuleDict>({{"k0", branch<ModuleList>({{"0", branch<Module>({{"cache", make_shared<Effect>("cache")}})},
                                                      {"1", branch<Module>({{"weight", parameter()}})}})}})},
      {"a", branch<ParameterDict>({{"gains", branch<ParameterList>({{"0", parameter()}})}})},
  });
  Recorder recorder;
  recorder.apply("net", root);
  CHECK(recorder.seen == std::vector<std::string>{"module net", "parameter net.z", "modules{} net.blocks",
                                                  "modules[] net.blocks.k0", "module net.blocks.k0.0",
                                                  "effect net.blocks.k0.0.cache", "module net.blocks.k0.1",
                                                  "parameter net.blocks.k0.1.weight", "parameters{} net.a",
                                                  "parameters[] net.a.gains", "parameter net.a.gains.0"});

  Halver halver;
  halver.apply("", root);
  CHECK(halver.calls == 3);
  CHECK(root->find_as<Parameter>("blocks.k0.1.weight")->dtype == DType::f16);
}

TEST_CASE("an empty root name adds no dot, even to a list") {
  const auto list = make_shared<ModuleList>();
  list->append(branch<Module>({{"w", parameter()}}));
  Recorder recorder;
  recorder.apply("", list);
  CHECK(recorder.seen == std::vector<std::string>{"modules[] ", "module 0", "parameter 0.w"});
}

TEST_CASE("ties survive replacement") {
  const NodePtr table = parameter();
  const auto root =
      branch<Module>({{"embed", branch<Module>({{"weight", table}})}, {"head", branch<Module>({{"weight", table}})}});
  Halver halver;
  halver.apply("", root);
  CHECK(halver.calls == 1);
  CHECK(root->find("embed.weight") != table);
  CHECK(root->find("embed.weight") == root->find("head.weight"));
}

TEST_CASE("a replaced module is not entered; a cycle or a null result is an error") {
  struct Swapper final : Mutator {
    NodePtr with;
    NodePtr visit_module(const std::string& path, const shared_ptr<Module>& node) override {
      return path == "a" ? with : visit_children(path, node);
    }
    NodePtr visit_parameter(const std::string& path, const shared_ptr<Parameter>& /*node*/) override {
      throw Error("entered " + path);
    }
  } swapper;
  const auto root = branch<Module>({{"a", branch<Module>({{"w", parameter()}})}});
  CHECK_REFUSED(swapper.apply("", root), "returned nothing for `a`");
  swapper.with = branch<Module>({{"v", parameter()}});
  swapper.apply("", root);
  CHECK(root->find("a") == swapper.with);

  root->set("again", root);
  CHECK_REFUSED(Recorder().apply("", root), "cycle");
  root->set("again", parameter());
}

TEST_CASE("names that form no tree still get their own paths") {
  Module root;
  const std::vector<std::string> names{".x", "a", "a.b", "c..d", "e.", "f.0"};
  for (const std::string& name : names) insert(root, name, parameter());
  std::vector<std::string> paths;
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    if (std::dynamic_pointer_cast<Parameter>(node)) paths.push_back(path);
    return true;
  });
  CHECK(paths == names);
}

TEST_CASE("a star is one name and two stars are many") {
  CHECK(path_matches("model.layers.*.mlp", "model.layers.10.mlp"));
  CHECK_FALSE(path_matches("model.*.mlp", "model.layers.10.mlp"));
  CHECK(path_matches("**.mlp.*_proj", "model.layers.10.mlp.up_proj"));
  CHECK(path_matches("**.head", "head"));
  CHECK(path_matches("model.**", "model.a.b"));
  CHECK_FALSE(path_matches("model.**", "model"));
  CHECK_FALSE(path_matches("model", "model.a"));
}

TEST_CASE("family expressions") {
  CHECK(computed("2 + hidden / 5 * 3") == Data(38));
  CHECK(computed("absent ?? 4 * hidden") == Data(256));
  CHECK(computed("1 / sqrt(hidden)") == Data(0.125));
  CHECK(computed("kinds[3 % 2] == 'window' && !absent ? -1 : 1") == Data(-1));
  CHECK(computed("absent ? 'x'").is_null());
  CHECK_REFUSED(computed("absent + 1"), "`absent` is missing");
  CHECK_REFUSED(computed("hidden / 0"), "divided by zero");
  CHECK_REFUSED(computed("(hidden + 1"), "expected `)` at its end");
  CHECK_REFUSED(computed("9223372036854775807 + hidden"), "overflows");
}

}  // namespace shardwright::testing
