//! Makes several workers look like one driver.
//!
//! Most processes have one worker and number devices as it does, and skip this layer. In any other, [`routing`] selects
//! the worker for each call, [`libraries`] copies code to the workers that need it, and [`cross_worker`] implements the
//! operations that involve two workers.

pub mod cross_worker;
pub mod libraries;
pub mod routing;
