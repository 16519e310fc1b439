// The link between hosts: the gloo that is inside Paddle.
#pragma once

#include <string>

#include "network_link.h"

namespace paddle_comm {

// Connects every two ranks. They all pass one `key`, which no earlier link has used.
std::unique_ptr<Link> connect_gloo(const std::string& key, int rank, int size);

}  // namespace paddle_comm
