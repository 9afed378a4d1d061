// Registers test cases, which main.cpp selects by name.
#pragma once

#include <functional>
#include <string>

struct Case {
    // On the command line, each underscore in `name` is a hyphen.
    Case(std::string name, std::function<void()> run);
};

#define CASE(name)                                                                                                     \
    static void name();                                                                                                \
    static Case name##_case(#name, name);                                                                              \
    static void name()
