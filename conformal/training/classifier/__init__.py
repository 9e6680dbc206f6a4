"""The fitted classifier: boosted trees, extremely randomised trees and logistic regression."""
