// Helpers shared by the benchmark programs, which respond to requests in the protocol of tests/gpu/serve.py.
#pragma once

#include "check.h"
#include "kernels.h"

#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <sstream>
#include <string>

// Returns the mean seconds of `count` calls of `action`.
template <typename Action> double time_calls(int count, Action action) {
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; i++) action();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

inline void synchronize() { OK(cudaStreamSynchronize(0)); }

inline double get_resident_bytes() {
    size_t total_pages, resident_pages;
    EXPECT(std::ifstream("/proc/self/statm") >> total_pages >> resident_pages);
    return double(resident_pages) * getpagesize();
}

// Takes a request's numeric argument, and returns seconds per operation or a number of bytes.
using Benchmark = std::function<double(size_t)>;

// Runs the benchmark that each input line names. A line is "NAME" or "NAME ARGUMENT".
inline void serve_requests(const std::map<std::string, Benchmark> &benchmarks, size_t default_argument) {
    for (std::string line, name; std::getline(std::cin, line);) {
        size_t argument;
        if (!(std::istringstream(line) >> name >> argument)) argument = default_argument;
        if (!benchmarks.count(name)) DIE("no benchmark is named %s", name.c_str());
        double result = benchmarks.at(name)(argument);
        OK(cudaGetLastError());
        printf("ok %.10g\n", result);
        fflush(stdout);
    }
}
