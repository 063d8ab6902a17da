#include "instep/hlo/division.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

#include "instep/hlo/ops.h"

namespace instep::hlo {
namespace {

constexpr char kUndivided = '.';

// The dimension that an axis divides, or -1.
int64_t dim_along(const Sharding& sharding, int64_t rank, int64_t axis) {
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (std::ranges::count(sharding.axes(dim), axis) > 0) return dim;
  }
  return -1;
}

// Shardy wants them in this order.
std::string factor_name(int64_t factor) {
  constexpr int64_t kLast = 'z' - 'i';
  return factor <= kLast ? std::string(1, static_cast<char>('i' + factor))
                         : text("z_", factor - kLast);
}

Value total_of(Value stacked) {
  // A flag says that a device's part went well.
  if (stacked.dtype() == DType::kBool) return reduce_min(stacked, {0});
  return reduce_sum(convert(stacked, is_half(stacked.dtype()) ? DType::kF32 : stacked.dtype()),
                    {0});
}

}  // namespace

std::string letters_for(int64_t rank, int64_t undivided) {
  std::string letters;
  for (int64_t dim = 0; dim < rank; ++dim)
    letters += dim == undivided || dim > 'z' - 'a' ? kUndivided : static_cast<char>('a' + dim);
  return letters;
}

Division::Division(const Instruction& call, Values operands, std::vector<Type> results)
    : call_(call), operands_(std::move(operands)) {
  std::vector<Type> types = types_of(operands_);
  types.insert(types.end(), results.begin(), results.end());
  std::string rule = call.rule;
  rule.replace(rule.find("->"), 2, ",");
  for (const auto word : std::views::split(rule, ',')) {
    const std::string given(word.begin(), word.end());
    const Type& type = types.at(terms_.size());
    Term& term = terms_.emplace_back(Term{.type = type,
                                          .letters = given.substr(given.starts_with('+') ? 1 : 0),
                                          .is_addend = given.starts_with('+')});
    for (int64_t dim = 0; dim < type.rank(); ++dim) {
      if (type.shape[dim] <= 1) term.letters[dim] = kUndivided;
    }
  }
}

Shape Division::sizes_of(char letter) const {
  Shape sizes;
  for (const Term& term : terms_) {
    if (const size_t dim = term.letters.find(letter); dim != std::string::npos)
      sizes.push_back(term.type.shape[dim]);
  }
  return sizes;
}

Values Division::emit_stand_in() const {
  std::string letters;
  std::vector<std::string> sizes;
  std::array<std::vector<std::string>, 2> sides;
  std::vector<Type> results;
  for (size_t i = 0; i < terms_.size(); ++i) {
    const Term& term = terms_[i];
    std::vector<std::string> names;
    for (int64_t dim = 0; dim < term.type.rank(); ++dim) {
      const char letter = term.letters[dim];
      const size_t factor =
          letter == kUndivided ? letters.size() : std::min(letters.find(letter), letters.size());
      names.push_back(factor_name(static_cast<int64_t>(factor)));
      if (factor < letters.size()) continue;
      letters += letter;
      const int64_t size =
          letter == kUndivided ? term.type.shape[dim] : std::ranges::max(sizes_of(letter));
      sizes.push_back(text(names.back(), "=", size));
    }
    sides.at(is_result(i) ? 1 : 0).push_back("[" + join(names) + "]");
    if (is_result(i)) results.push_back(term.type);
  }
  return operands_[0].builder().emit(
      "instep.vendor_call", operands_, results,
      verbatim(text("call_target_name = \"kernel\", sdy.sharding_rule = #sdy.op_sharding_rule<(",
                    join(sides[0]), ")->(", join(sides[1]), ")",
                    sizes.empty() ? "" : " {" + join(sizes) + "}", ", custom>")));
}

// About how many, if that axis divides that letter.
int64_t Division::bytes_moved(const Shardings& wanted, int64_t axis, char letter) const {
  int64_t moved = 0;
  for (size_t i = 0; i < terms_.size(); ++i) {
    const Term& term = terms_[i];
    const int64_t bytes = term.type.bytes();
    const int64_t dim = dim_along(*wanted[i], term.type.rank(), axis);
    const bool has_letter = term.letters.find(letter) != std::string::npos;
    if (dim < 0) {
      // An operand is cut for nothing. A result is gathered, or summed and gathered.
      if (is_result(i)) moved += has_letter ? bytes : 2 * bytes;
    } else if (term.letters[dim] != letter) {
      moved += has_letter ? bytes / 2 : bytes;
    }
  }
  return moved;
}

Division::Choice Division::choose(const DeviceMesh& mesh, const Shardings& wanted) const {
  Choice choice;
  const auto can_divide = [&](char letter, int64_t axis) {
    if (letter == kUndivided) return false;
    const int64_t count = element_count(pick(mesh.sizes, choice[letter])) * mesh.sizes[axis];
    const Shape sizes = sizes_of(letter);
    return std::ranges::min(sizes) == std::ranges::max(sizes) ||
           std::ranges::all_of(sizes, [&](int64_t size) { return size % count == 0; });
  };
  // In the order in which they divide the arrays, since the slowest of a letter's must come first.
  Dims axes;
  for (size_t i = 0; i < terms_.size(); ++i) {
    for (int64_t dim = 0; dim < terms_[i].type.rank(); ++dim) {
      std::ranges::copy_if(wanted[i]->axes(dim), std::back_inserter(axes),
                           [&](int64_t axis) { return std::ranges::count(axes, axis) == 0; });
    }
  }
  for (const int64_t axis : axes) {
    std::set<std::pair<int64_t, char>> by_cost;
    for (size_t i = 0; i < terms_.size(); ++i) {
      const int64_t dim = dim_along(*wanted[i], terms_[i].type.rank(), axis);
      if (dim >= 0 && can_divide(terms_[i].letters[dim], axis))
        by_cost.emplace(bytes_moved(wanted, axis, terms_[i].letters[dim]), terms_[i].letters[dim]);
    }
    if (!by_cost.empty()) choice[by_cost.begin()->second].push_back(axis);
  }
  std::erase_if(choice, [](const auto& each) { return each.second.empty(); });
  return choice;
}

Values Division::call_with(const Values& operands, const std::vector<Type>& results) const {
  Attributes attributes = call_.attributes;
  for (auto& [name, attribute] : attributes) {
    auto* words = std::get_if<std::string>(&attribute);
    for (int64_t dim = 0; words && dim < operands[0].rank(); ++dim) {
      const std::string share = text('<', call_.rule[dim], '>');
      if (const size_t place = words->find(share); place != std::string::npos)
        words->replace(place, share.size(), text(operands[0].size(dim)));
    }
  }
  Builder& builder = operands[0].builder();
  const Values made =
      builder.emit(call_.name, operands, results, std::move(attributes), call_.regions);
  builder.set_precision(call_.precision);
  builder.weigh(call_.weight);
  return made;
}

Values Division::emit_as_it_is() const {
  std::vector<Type> results;
  for (size_t i = operands_.size(); i < terms_.size(); ++i) results.push_back(terms_[i].type);
  return call_with(operands_, results);
}

Values Division::emit(const Shardings& given) const {
  const auto divided = std::ranges::find_if_not(given, &Sharding::is_whole);
  const DeviceMesh* mesh = divided == given.end() ? nullptr : (*divided)->mesh();
  Shardings wanted = given;
  std::ranges::replace_if(
      wanted, [&](const Sharding* each) { return each->mesh() != mesh; }, Sharding::whole());
  const Choice choice = mesh ? choose(*mesh, wanted) : Choice();

  // An addend and a partial sum are stacked, along a first dimension that the summed axes divide.
  Values operands;
  Shardings of_operands;
  Shardings of_results;
  std::vector<Type> parts;
  std::vector<bool> is_stacked;
  for (size_t i = 0; i < terms_.size(); ++i) {
    const Term& term = terms_[i];
    // An addend is part of the first result.
    const std::string& kept = term.is_addend ? terms_[operands_.size()].letters : term.letters;
    std::vector<Dims> axes;
    for (const char letter : term.letters)
      axes.push_back(choice.contains(letter) ? choice.at(letter) : Dims());
    if (is_result(i)) parts.push_back(Sharding::on(mesh, axes)->part(term.type));
    Dims summed;
    for (const auto& [letter, own] : choice) {
      if (kept.find(letter) == std::string::npos)
        summed.insert(summed.end(), own.begin(), own.end());
    }
    is_stacked.push_back(!summed.empty() && (is_result(i) || term.is_addend));
    if (is_stacked[i]) axes.insert(axes.begin(), summed);
    const Sharding* sharding = Sharding::on(mesh, axes);
    if (is_result(i)) {
      if (term.type.bytes() > 0) of_results.push_back(sharding);
      continue;
    }
    const Value x = is_stacked[i] ? unsqueeze(operands_[i], 0) : operands_[i];
    operands.push_back(padded_to(x, sharding->held(x.type()).shape));
    of_operands.push_back(sharding);
  }
  if (choice.empty()) {
    for (Value& x : operands) x = constrained(x, Sharding::whole());
    Values results = call_with(operands, parts);
    for (Value& x : results) x = x.count() > 0 ? constrained(x, Sharding::whole()) : x;
    return results;
  }

  const size_t first_result = operands_.size();
  // A partial sum is not rounded to 16 bits, or it might even overflow.
  bool widens = false;
  for (size_t i = first_result; call_.name == "stablehlo.custom_call" && i < terms_.size(); ++i)
    widens |= is_stacked[i] && is_half(terms_[i].type.dtype);
  const auto wide = [&](DType dtype) { return widens && is_half(dtype) ? DType::kF32 : dtype; };
  for (Type& part : parts) part.dtype = wide(part.dtype);
  const Values made = on_each_device(*mesh, operands, of_operands, of_results, [&](Values own) {
    for (size_t i = 0; i < own.size(); ++i) {
      own[i] = convert(own[i], wide(own[i].dtype()));
      if (is_stacked[i])
        own[i] = reshape(own[i], pick(own[i].shape(), dim_range(1, own[i].rank())));
    }
    Values kept;
    for (size_t i = first_result; const Value x : call_with(own, parts)) {
      if (x.count() > 0) kept.push_back(is_stacked[i] ? unsqueeze(x, 0) : x);
      ++i;
    }
    return kept;
  });
  Values results;
  for (size_t i = first_result, next = 0; i < terms_.size(); ++i) {
    const Type& type = terms_[i].type;
    if (type.bytes() == 0) {
      results.push_back(broadcast_to(constant(operands[0].builder(), type.dtype, 0), type.shape));
      continue;
    }
    const Value x = made[next++];
    results.push_back(cut_to(convert(is_stacked[i] ? total_of(x) : x, type.dtype), type.shape));
  }
  return results;
}

}  // namespace instep::hlo
