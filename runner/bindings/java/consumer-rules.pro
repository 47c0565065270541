# The native library finds these by name.
-keep class org.pumice.Native { *; }
