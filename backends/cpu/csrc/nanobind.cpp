// Compiles nanobind's own library into the module.
#include <nb_combined.cpp>
