#pragma once

// StableHLO's ops as functions on values. Each checks its rule and throws RuleError.

#include "instep/hlo/contraction.h"
#include "instep/hlo/elementwise.h"
#include "instep/hlo/indexing.h"
#include "instep/hlo/movement.h"
#include "instep/hlo/reduction.h"
