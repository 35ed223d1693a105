"""The Fourier unit, and the FFT conv block around it."""
