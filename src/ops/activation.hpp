#pragma once

namespace actorpp::ops {

enum class Activation { Silu, Relu, GeluTanh, GeluErf };

}  // namespace actorpp::ops
