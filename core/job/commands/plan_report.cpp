// plan --report: the plan as a page.
#include "job/commands/estimate.hpp"
#include "job/commands/single_files.hpp"
#include "report/sections.hpp"

namespace shardwright {

Result plan_with_report(const Context& context) {
  const Data& path = context.settings["report"];
  guard_files(context, Data::List(1, path));
  Result result = plan_command(context);
  if (path.is_null()) return result;
  report::Page page(result.text.substr(0, result.text.find('\n')));
  report::add_weights_by_stage(page, result.data);
  report::add_tensor_cuts(page, result.data);
  report::add_collectives(page, result.data);
  write_file(context, path, page.html());
  return result;
}

}  // namespace shardwright
