#include <shardwright/account.hpp>

namespace shardwright {

void Account::change(std::string name, std::string why) { changed.push_back({std::move(name), std::move(why)}); }

void Account::leave_out(std::string name, std::string why) { left_out.push_back({std::move(name), std::move(why)}); }

void Account::object(std::string name, std::string why, std::string works) {
  objections.push_back({std::move(name), std::move(why), std::move(works)});
}

void Account::add(const Account& other) {
  changed.insert(changed.end(), other.changed.begin(), other.changed.end());
  left_out.insert(left_out.end(), other.left_out.begin(), other.left_out.end());
  objections.insert(objections.end(), other.objections.begin(), other.objections.end());
}

}  // namespace shardwright
