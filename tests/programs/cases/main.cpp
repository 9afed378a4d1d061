// Runs one test case, selected by name. Every case passes on a real GPU and has deterministic output.
#include "case.h"

#include <algorithm>
#include <map>
#include <stdio.h>
#include <unistd.h>

constexpr unsigned TIMEOUT_SECONDS = 120;

static std::map<std::string, std::function<void()>> &get_registry() {
    static std::map<std::string, std::function<void()>> registry;
    return registry;
}

Case::Case(std::string name, std::function<void()> run) {
    std::replace(name.begin(), name.end(), '_', '-');
    if (!get_registry().emplace(name, run).second) {
        fprintf(stderr, "duplicate case name %s\n", name.c_str());
        _exit(1);
    }
}

int main(int argc, char **argv) {
    std::string name = argc == 2 ? argv[1] : "";
    if (name == "--list") {
        for (auto &entry : get_registry()) puts(entry.first.c_str());
    } else if (get_registry().count(name)) {
        // SIGALRM terminates a deadlocked case.
        alarm(TIMEOUT_SECONDS);
        get_registry()[name]();
        printf("%s: ok\n", name.c_str());
    } else {
        fprintf(stderr, "usage: %s --list | NAME\n", argv[0]);
        return 2;
    }
}
