#pragma once

// All of the library but actorpp/mpi.hpp.
#include "actorpp/commands.hpp"
#include "actorpp/data.hpp"
#include "actorpp/error.hpp"
#include "actorpp/events.hpp"
#include "actorpp/front_end.hpp"
#include "actorpp/model.hpp"
#include "actorpp/objective.hpp"
#include "actorpp/optimizer.hpp"
#include "actorpp/runtime.hpp"
#include "actorpp/sampling.hpp"
#include "actorpp/schedule.hpp"
#include "actorpp/simulate.hpp"
#include "actorpp/topology.hpp"
#include "actorpp/transformers_backend.hpp"
#include "actorpp/values.hpp"
