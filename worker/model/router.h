#pragma once

#include "worker/model/context.h"
#include "worker/model/linear.h"

namespace ft::model {

// Which experts each token goes to. Every choice becomes a row, and the rows are sorted by expert.
// It is made on the device with no sync, and no token is dropped.
struct Routing {
  Tensor probabilities;  // fp32 [tokens, experts]
  Tensor chosen;         // int64 [tokens, per_token]
  Tensor rows_of_token;  // [tokens, per_token]
  Tensor token_of_row;
  Tensor row_weights;  // fp32
  LinearRows rows;

  bool exists() const { return chosen.defined(); }
};

Routing Route(const Pass& pass, const Tensor& x, const Tensor& router);

// Adds a block's routing to the pass's tally.
void Tally(const Pass& pass, int64_t block, const Routing& routing);

// Adds the router's share of x's gradient to `dx`.
void RouteBackward(const Pass& pass, const Routing& routing, const Tensor& d_row_weights,
                   const Tensor& x, const Tensor& router, const ops::Sink& d_router,
                   const Tensor& dx);

}  // namespace ft::model
