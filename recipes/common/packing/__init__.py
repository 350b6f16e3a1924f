"""Token trees and their attention."""
